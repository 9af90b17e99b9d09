// The little of Markdown that makes an answer easier to read: fenced code, `code` and **bold**. The rest stays as typed.

import { element } from "./dom.js";

// A fence that is still open runs to the end, so that code looks like code while it streams.
const FENCE = /^ {0,3}```[^`\n]*\n([^]*?)(?:^ {0,3}```[ \t]*(?:\n|(?![^]))|(?![^]))/m;
const CODE = /`[^`\n]+`/u;
// Stars that touch an operand or a path on their outer side, or a space on their inner side, are not emphasis: a**2,
// (a+b)**2, x ** y, f(**kwargs), src/**/test. Scripts that have no spaces, such as Chinese, may touch them.
const BOLD = /(?<![\w\p{sc=Latin}\p{sc=Greek})\]}|'/*])\*\*(?![\s/])[^*\n]+(?<!\s)\*\*(?![\w\p{sc=Latin}(/*])/u;
const SPAN = new RegExp(`(${CODE.source}|${BOLD.source})`, "u");

/** The nodes that show `text`. */
export function prose(text) {
  return text.split(FENCE).flatMap((part, index) => {
    if (index % 2) return [element("pre", part.replace(/\n$/, ""))];
    const trimmed = part.replace(/^\n+/, "").trimEnd();
    if (!trimmed) return [];
    const paragraph = document.createElement("p");
    trimmed.split(SPAN).forEach((piece, position) => paragraph.append(position % 2 ? span(piece) : piece));
    return [paragraph];
  });
}

function span(marked) {
  return marked.startsWith("`") ? element("code", marked.slice(1, -1)) : element("strong", marked.slice(2, -2));
}

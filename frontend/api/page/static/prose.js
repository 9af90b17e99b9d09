// The little of Markdown that makes an answer easier to read: fenced code, `code` and **bold**. The rest stays as typed.

import { element } from "./dom.js";

// A fence that is still open runs to the end, so that code looks like code while it streams.
const FENCE = /^ {0,3}```[^`\n]*\n([^]*?)(?:^ {0,3}```[ \t]*(?:\n|(?![^]))|(?![^]))/m;
const SPAN = /(`[^`\n]+`|\*\*[^*\n]+\*\*)/;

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

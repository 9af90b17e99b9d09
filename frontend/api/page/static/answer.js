// One answer in the transcript, drawn as its chunks arrive.

import { count, hasSelection, morph, notify, plural, stamp, write } from "./dom.js";
import { explain } from "./problems.js";
import { prose } from "./prose.js";

const ENDINGS = { length: "cut off at the length limit", content_filter: "cut off by the content filter" };

export class Answer {
  text = "";
  #reasoning = "";
  #view = stamp("answer");
  #figures = [];
  #problem = "";
  #frame = null;

  /** `keepingPlace(change)` runs a change to the transcript, and keeps the reader's scroll position. */
  constructor(transcript, keepingPlace) {
    this.keepingPlace = keepingPlace;
    this.#view.root.setAttribute("aria-busy", "true"); // a screen reader then waits for the whole answer
    transcript.append(this.#view.root);
  }

  add({ choices: [choice], timings }) {
    const { content, reasoning_content: reasoning } = choice?.delta ?? {};
    if (content && !this.text && !hasSelection(this.#view.reasoning)) this.#view.thinking.open = false;
    this.text += content ?? "";
    this.#reasoning += reasoning ?? "";
    if (timings) this.#figures = [...figures(timings), ENDINGS[choice?.finish_reason]];
    this.#frame ??= requestAnimationFrame(() => this.#draw());
  }

  stopped() {
    this.#figures = ["Stopped"];
  }

  failed(error) {
    this.#problem = explain(error);
  }

  end() {
    cancelAnimationFrame(this.#frame);
    this.#view.root.removeAttribute("aria-busy");
    this.#draw();
    if (this.#problem) this.#view.problem.scrollIntoView({ block: "nearest" });
  }

  #draw() {
    this.#frame = null;
    this.keepingPlace(() => {
      this.#view.thinking.hidden = !this.#reasoning.trim();
      write(this.#view.reasoning, this.#reasoning.trim());
      morph(this.#view.text, prose(this.text));
      notify(this.#view.problem, this.#problem);
      notify(this.#view.figures, this.#figures.filter(Boolean).join(" · "));
    });
  }
}

/** The line of figures under an answer, from the server's `timings`. */
function figures({ predicted_n: tokens, predicted_per_second: rate, prompt_ms: firstMs, cache_n: cached }) {
  return [
    plural(tokens, "token"),
    rate > 0 && `${rate.toFixed(1)} tokens/s`,
    `first after ${count(Math.round(firstMs))} ms`,
    cached > 0 && `${count(cached)} cached`,
  ];
}

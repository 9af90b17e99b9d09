// The chat box: its model, its history, and the one answer that may be under way.

import { Answer } from "./answer.js";
import { streamChat } from "./api.js";
import { byId, element, hasSelection, write } from "./dom.js";

const NEAR_THE_END_PX = 48;
const [picker, transcript, message, send, stop] = ["model", "transcript", "message", "send", "stop"].map(byId);

let history = [];
let underWay = null; // the AbortController of the answer that is streaming

export function offerModels(models) {
  const names = models.filter(({ skills }) => skills.includes("chat")).map(({ id }) => id);
  const chosen = picker.value;
  if (JSON.stringify(names) !== JSON.stringify([...picker.options].map(({ value }) => value))) {
    picker.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  }
  picker.disabled = message.disabled = send.disabled = !names.length;
  if (!names.length) write(byId("invitation"), "No model here can chat.");
}

async function takeTurn(content) {
  const conversation = history; // "New chat" replaces it, and so forgets this turn too
  const question = { role: "user", content };
  transcript.append(Object.assign(element("p", content, "question"), { dir: "auto" }));
  const answer = new Answer(transcript, keepingPlace);
  transcript.scrollTop = transcript.scrollHeight;
  const { signal } = setUnderWay(new AbortController());
  try {
    for await (const chunk of streamChat({ model: picker.value, messages: [...conversation, question] }, signal)) {
      answer.add(chunk);
    }
  } catch (error) {
    if (signal.aborted) answer.stopped();
    else answer.failed(error);
  }
  setUnderWay(null);
  // A message that got no answer stays out of the history, and is handed back to be sent again.
  if (answer.text) conversation.push(question, { role: "assistant", content: answer.text });
  else if (conversation === history) keepingPlace(() => (message.value ||= content));
  answer.end(); // last, since a long message makes the box grow over the end of the transcript
}

function setUnderWay(controller) {
  if ([send, stop].includes(document.activeElement)) message.focus(); // or focus would vanish with the button
  underWay = controller;
  send.hidden = Boolean(controller);
  stop.hidden = !controller;
  return controller;
}

/** Runs a change to the transcript, then scrolls to its end unless the reader has scrolled back or is selecting. */
function keepingPlace(change) {
  const atTheEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < NEAR_THE_END_PX;
  change();
  if (atTheEnd && !hasSelection(transcript)) transcript.scrollTop = transcript.scrollHeight;
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  const content = message.value.trim();
  if (!content || underWay) return;
  message.value = "";
  takeTurn(content);
});

message.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    byId("composer").requestSubmit();
  }
});

// Send and Stop take each other's place, so the second click of a double click would land on the other.
const isRepeated = (click) => click.detail > 1;
send.addEventListener("click", (event) => isRepeated(event) && event.preventDefault());
stop.addEventListener("click", (event) => isRepeated(event) || underWay?.abort());

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) underWay?.abort();
});

byId("new-chat").addEventListener("click", () => {
  underWay?.abort();
  history = [];
  transcript.replaceChildren();
  message.focus();
});

// The chat box: its model, its history, and the one answer that may be under way.

import { Answer } from "./answer.js";
import { streamChat } from "./api.js";
import { allowImages, hasImages, returnImages, takeImages, thumbnail } from "./attachments.js";
import { byId, element, hasSelection, write } from "./dom.js";

const NEAR_THE_END_PX = 48;
const [picker, transcript, message, send, stop] = ["model", "transcript", "message", "send", "stop"].map(byId);

let offered = []; // the models and adapters that can chat
let history = [];
let underWay = null; // the AbortController of the answer that is streaming

export function offerModels(models) {
  offered = models.filter(({ skills }) => skills.includes("chat"));
  const names = offered.map(({ id }) => id);
  const chosen = picker.value;
  if (JSON.stringify(names) !== JSON.stringify([...picker.options].map(({ value }) => value))) {
    const label = ({ id, parent }) => (parent ? `${id} (adapter)` : id);
    picker.replaceChildren(...offered.map((model) => new Option(label(model), model.id, false, model.id === chosen)));
  }
  picker.disabled = message.disabled = send.disabled = !names.length;
  if (!names.length) write(byId("invitation"), "No model here can chat.");
  followPicker();
}

function followPicker() {
  allowImages(offered[picker.selectedIndex]?.skills.includes("vision"));
}

async function takeTurn(text, images) {
  const conversation = history; // "New chat" replaces it, and so forgets this turn too
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  const question = { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text };
  const shown = Object.assign(element("p", text, "question"), { dir: "auto" });
  shown.prepend(...images.map(thumbnail));
  transcript.append(shown);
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
  else if (conversation === history) keepingPlace(() => handBack(text, images));
  answer.end(); // last, since a long message makes the box grow over the end of the transcript
}

function handBack(text, images) {
  message.value ||= text;
  returnImages(images);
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
  const text = message.value.trim();
  if (!(text || hasImages()) || underWay) return;
  message.value = "";
  takeTurn(text, takeImages());
});

picker.addEventListener("change", followPicker);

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

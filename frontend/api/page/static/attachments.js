// The images that wait to go with the next message. They are picked, pasted or dropped.

import { byId, element, notify } from "./dom.js";

const [tray, picker, button, problem, composer] = ["tray", "files", "attach", "attach-problem", "composer"].map(byId);
const TYPES = picker.accept.split(",");

let waiting = []; // each is { name, url }, with a data URL

export function allowImages(allowed) {
  button.hidden = !allowed;
}

export const hasImages = () => waiting.length > 0;

/** Empties the tray, and returns what it held. */
export function takeImages() {
  const images = waiting;
  show([]);
  return images;
}

export const returnImages = (images) => show([...images, ...waiting]);

export const thumbnail = ({ name, url }) => Object.assign(element("img", "", "thumbnail"), { src: url, alt: name });

function show(images) {
  waiting = images;
  notify(problem, "");
  tray.replaceChildren(...images.map(removeButton));
}

function removeButton(image) {
  const remove = Object.assign(element("button", ""), { type: "button", title: `Remove ${image.name}` });
  remove.append(thumbnail(image));
  remove.addEventListener("click", () => show(waiting.filter((each) => each !== image)));
  return remove;
}

async function attach(files) {
  try {
    if (button.hidden) throw new Error("This model takes no images.");
    const images = await Promise.all(files.map(read));
    show([...waiting, ...images]);
  } catch (error) {
    notify(problem, error.message);
  }
}

function read(file) {
  return new Promise((resolve, reject) => {
    if (!TYPES.includes(file.type)) throw new Error(`${file.name} is not a PNG, JPEG, WebP or GIF image.`);
    const reader = new FileReader();
    reader.onload = () => resolve({ name: file.name, url: reader.result });
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

function attachFrom(event, transfer) {
  if (!transfer.files.length) return;
  event.preventDefault();
  attach([...transfer.files]);
}

button.addEventListener("click", () => picker.click());
picker.addEventListener("change", () => {
  attach([...picker.files]);
  picker.value = ""; // or the same file could not be picked again
});
// An office program copies text with a picture of it, and there the text is what is meant.
composer.addEventListener("paste", (event) => {
  if (!event.clipboardData.types.includes("text/rtf")) attachFrom(event, event.clipboardData);
});
composer.addEventListener("drop", (event) => attachFrom(event, event.dataTransfer));
composer.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());

// The API key: asked for when the server wants one, and kept for as long as this tab is open.

import { byId } from "./dom.js";

const STORED_AS = `tokenyard key for ${location.pathname}`; // a proxy may put several servers on one origin
const [dialog, input, forget] = ["key-dialog", "key", "forget-key"].map(byId);

let asking = null;

export const currentKey = () => sessionStorage.getItem(STORED_AS);

/** Asks for a key, and resolves once there is one to try other than `refused`. Calls that overlap share one dialog. */
export async function replaceKey(refused) {
  if (currentKey() !== refused) return;
  asking ??= ask(refused !== null).finally(() => (asking = null));
  await asking;
}

async function ask(wasWrong) {
  byId("key-refused").hidden = !wasWrong;
  // Nothing works without a key, so a dialog that is dismissed comes back.
  do {
    input.value = dialog.returnValue = "";
    dialog.showModal();
    await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  } while (!dialog.returnValue);
  sessionStorage.setItem(STORED_AS, input.value.trim());
  input.value = "";
  forget.hidden = false;
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  dialog.close("given");
});

forget.hidden = currentKey() === null;
forget.addEventListener("click", () => {
  sessionStorage.removeItem(STORED_AS);
  location.reload();
});

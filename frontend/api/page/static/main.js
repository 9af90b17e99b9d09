// Polls the server's state every second, for as long as the page is in view.

import { get } from "./api.js";
import { offerModels } from "./chat.js";
import { showFleet, showOutage } from "./fleet.js";

const POLL_MS = 1000;

async function poll() {
  try {
    const models = (await get("v1/models")).data.filter((model) => !model.alias_of);
    offerModels(models);
    const bases = models.filter((model) => !model.parent);
    showFleet(await get("fleet"), bases);
  } catch (error) {
    showOutage(error);
  }
  setTimeout(() => requestAnimationFrame(poll), POLL_MS); // a hidden tab gets no frames
}

poll();

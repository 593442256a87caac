// The bar that shows how much of a prompt the model has read, and the time left.

import {byId, showText} from "./dom.js";

const TICK_MS = 1000;
let ticker;

function formatDuration(seconds) {
  if (seconds < 90) return `${Math.ceil(seconds)} s`;
  if (seconds < 90 * 60) return `${Math.round(seconds / 60)} min`;
  return `${(seconds / 3600).toFixed(1)} h`;
}

export function hideProgress() {
  clearInterval(ticker);
  byId("progress").hidden = true;
}

// Until the server reports progress, the request is in its queue or the model is loading.
export function showWaiting() {
  byId("progress").hidden = false;
  byId("progress-bar").removeAttribute("value");
  showText("progress-text", "Waiting for the model");
}

// Takes a stream's `prompt_progress`. Cached tokens took no time, so they do not count towards the speed.
// Reports can be minutes apart on a large model, so the time counts down between them.
export function showProgress({total, cache, processed, time_ms}) {
  const computed = processed - cache;
  const counts = `Prompt: ${processed.toLocaleString()} of ${total.toLocaleString()} tokens`;
  clearInterval(ticker);
  showText("progress-text", counts);
  if (computed <= 0) return;
  byId("progress-bar").value = computed / (total - cache);
  const expectedEnd = performance.now() + (total - processed) * time_ms / computed;
  const tick = () => {
    const seconds = (expectedEnd - performance.now()) / 1000;
    showText("progress-text", seconds > 0 ? `${counts}, about ${formatDuration(seconds)} left` : counts);
  };
  tick();
  ticker = setInterval(tick, TICK_MS);
}

// Polls the server's /status, and shows its state, its speeds and the map of experts.

import {getJson} from "./api.js";
import {byId, showText} from "./dom.js";

const POLL_MS = 500;
const POLLS_AVERAGED = 6;
const TIER_COLOURS = ["--disk", "--ram", "--vram"]; // by an expert's digit in `tiers`
const MAX_MAP_HEIGHT = 400; // in CSS pixels
// These three are in device pixels. Narrow cells are drawn taller than wide, and without gaps.
const MIN_CELL_HEIGHT = 2;
const PREFERRED_CELL_HEIGHT = 6;
const MIN_WIDTH_FOR_GAP = 5;

let recent = []; // the last few statuses, the oldest first

export function formatSpeed(tokensPerSecond) {
  return tokensPerSecond.toFixed(tokensPerSecond < 100 ? 1 : 0);
}

// Shows the rates between two statuses, or since the server started if there is no earlier one.
// A rate keeps its last value when no work was done in between.
function showRates(now, before) {
  const gain = name => now[`${name}_total`] - (before?.[`${name}_total`] ?? 0);
  const showRate = (id, amount, per, format) => {
    if (per > 0) showText(id, format(amount / per));
  };
  const uses = gain("expert_hits") + gain("expert_prefetched") + gain("expert_misses");
  const bytes = gain("decode_read_bytes") + gain("prefill_read_bytes");
  const seconds = gain("decode_seconds") + gain("prefill_seconds");
  showRate("decode", gain("decode_tokens"), gain("decode_seconds"), formatSpeed);
  showRate("prefill", gain("prefill_tokens"), gain("prefill_seconds"), formatSpeed);
  showRate("hits", gain("expert_hits"), uses, share => `${(100 * share).toFixed(0)}%`);
  showRate("disk", bytes, seconds, rate => `${(rate / 1e6).toFixed(0)} MB/s`);
}

function drawMap({tiers, moe_layers: layers, experts}) {
  const canvas = byId("map");
  const style = getComputedStyle(canvas);
  const colours = TIER_COLOURS.map(name => style.getPropertyValue(name));
  const width = Math.max(1, Math.floor(canvas.clientWidth * devicePixelRatio / experts));
  const tallest = Math.floor(MAX_MAP_HEIGHT * devicePixelRatio / layers);
  const height = Math.max(MIN_CELL_HEIGHT, Math.min(Math.max(width, PREFERRED_CELL_HEIGHT), tallest));
  const gap = width >= MIN_WIDTH_FOR_GAP ? 1 : 0;
  canvas.width = width * experts;
  canvas.height = height * layers;
  const pen = canvas.getContext("2d");
  for (let index = 0; index < tiers.length; index++) {
    pen.fillStyle = colours[tiers[index]];
    pen.fillRect(index % experts * width, Math.floor(index / experts) * height, width - gap, height - gap);
  }
}

function describeState({requests_running: running, requests_waiting: waiting, asleep}) {
  if (waiting > 0) return `${running} running, ${waiting} waiting`;
  if (running > 0) return `${running} running`;
  return asleep ? "asleep" : "idle";
}

function showStatus(status) {
  showText("state", `${status.device} · ${describeState(status)}`);
  const last = recent.at(-1);
  if (!last || status.requests_running || last.requests_running || last.requests_total !== status.requests_total)
    showRates(status, recent[0]);
  recent = [...recent, status].slice(-POLLS_AVERAGED);
  byId("experts").hidden = !status.tiers;
  if (!status.tiers) return;
  drawMap(status);
  showText("in-vram", status.experts_in_vram);
  showText("in-ram", status.experts_in_ram);
  showText("on-disk", status.experts_on_disk);
  showText("shape", `${status.moe_layers} layers down, ${status.experts} experts across`);
}

// Polls for as long as the page is open, and passes each status to `onStatus`. Its second argument is true for the
// first status, and for the first after a failure, when the server may have been started again with other models.
export async function pollStatus(onStatus) {
  for (;;) {
    try {
      const status = await getJson("status");
      await onStatus(status, recent.length === 0);
      showStatus(status);
    } catch (error) {
      recent = [];
      showText("state", error.status === 401 ? "needs the key" : "not reachable");
    }
    await new Promise(resolve => setTimeout(resolve, POLL_MS));
  }
}

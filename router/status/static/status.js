"use strict";

const POLL_MS = 1000, PATIENCE_MS = 5000, POINTS = 60, NONE = "–";
const MEANINGS = {
  grammar: "its grammar compiles",
  admission: "waits for free pages",
  reservation: "waits for decode’s pages",
  queue: "waits for its turn",
  prefill: "reads the prompt",
  transfer: "sends the last pages",
  receive: "waits for prefill’s pages",
  decode: "writes the answer",
};

const byId = (id) => document.getElementById(id);

// Strings become text nodes, and never markup.
function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function draw(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const orNone = (format) => (value) => (value == null ? NONE : format(value));
const digits = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 1 ? 2 : value < 100 ? 1 : 0 });
const number = orNone(digits);
const percent = orNone((share) => `${Math.round(100 * share)}%`);
const time = orNone((seconds) => (seconds < 1 ? `${digits(1000 * seconds)} ms` : `${digits(seconds)} s`));
const speed = orNone((bytes) => {
  const [size, unit] = bytes < 1e6 ? [1e3, "kB"] : bytes < 1e9 ? [1e6, "MB"] : [1e9, "GB"];
  return `${digits(bytes / size)} ${unit}/s`;
});

// Each has a title, a figure with its format, and a note.
const CARDS = [
  ["Requests/s", (it) => it.rates.requests_per_s, number,
    ({ rates }) => `${rates.requests_failed} failed · ${rates.requests_refused} refused`],
  ["Output tokens/s", (it) => it.rates.output_tokens_per_s, number,
    (it) => `requests in flight: ${number(it.requests_in_flight)}`],
  ["TTFT, median", (it) => it.latency.first_token_s?.p50, time,
    (it) => `p99 ${time(it.latency.first_token_s?.p99)}`],
  ["ITL, median", (it) => it.latency.token_gap_s?.p50, time,
    (it) => `p99 ${time(it.latency.token_gap_s?.p99)}`],
  ["Cache hits", (it) => it.rates.cache_hit_rate, percent,
    (it) => `of ${number(it.rates.prompt_tokens_per_s)} prompt tokens/s`],
  ["KV transfers", (it) => it.rates.transfer_bytes_per_s, speed,
    ({ rates }) => `${number(rates.transfers_failed)} failed · ${number(rates.retries)} retries`],
];

function sparkline(values) {
  const top = Math.max(...values.map((value) => value ?? 0)) || 1, first = POINTS - values.length;
  const known = values.flatMap((value, index) => (value == null ? [] : [[first + index, 1 - value / top]]));
  const area = known.length ? [[known[0][0], 1], ...known, [known.at(-1)[0], 1]] : [];
  return draw("svg", { viewBox: `0 0 ${POINTS - 1} 1`, preserveAspectRatio: "none", "aria-hidden": true },
    draw("polygon", { class: "area", points: area.join(" ") }),
    draw("polyline", { class: "trend", points: known.join(" ") }));
}

function card([title, figure, format, note], report) {
  return make("section", {}, make("h2", {}, title), make("strong", {}, format(figure(report))),
    make("small", {}, note(report)), sparkline(report.history.map(figure)));
}

function meter(share, text) {
  const bar = make("b", {});
  bar.style.width = `${100 * (share ?? 0)}%`;
  return make("span", { className: "meter" }, make("i", {}, bar), make("span", {}, text));
}

function row(cells, tag = "td") {
  return make("tr", {}, ...cells.map((cell) => make(tag, {}, ...[cell].flat())));
}

function table(className, headings, rows) {
  return make("div", { className: `scroll ${className}` }, make("table", {},
    make("thead", {}, row(headings, "th")), make("tbody", {}, ...rows)));
}

function workerRows(it) {
  const figures = row([
    it.name.replace(/^http:\/\//, ""),
    number(it.running ?? it.load),
    number(it.queued),
    number(it.queued_prompt_tokens),
    percent(it.cache_hit_rate),
    meter(it.kv_usage, percent(it.kv_usage)),
  ]);
  if (!it.problem) return [figures];
  return [figures, make("tr", {}, make("td", { className: "problem", colSpan: figures.cells.length }, it.problem))];
}

function pool({ role, workers, stages }) {
  const usable = workers.filter((worker) => !worker.problem).length;
  const longest = Math.max(...stages.map((stage) => stage.mean_s ?? 0)) || 1;
  const section = make("section", { id: role }, make("h2", {}, role),
    make("small", {}, `${usable} of ${workers.length} usable`));
  if (stages.length) {
    section.append(table("stages", ["Stage", "Requests now", "Mean time"], stages.map((it) => row([
      [it.stage, make("small", {}, MEANINGS[it.stage] ?? "")],
      number(it.requests),
      meter(it.mean_s / longest, time(it.mean_s)),
    ]))));
  }
  const headings = ["Worker", "Running", "Queued", "Queued tokens", "Hits", "KV use"];
  section.append(table("workers", headings, workers.flatMap(workerRows)));
  return section;
}

function showState(state, cause) {
  Object.assign(byId("state"), { textContent: state, className: state });
  Object.assign(byId("cause"), { textContent: cause ?? "", hidden: !cause });
  document.title = `Twostroke: ${state}`;
  byId("login").hidden = state !== "locked";
  document.querySelector("main").classList.toggle("stale", state === "locked" || state === "unreachable");
}

function show(report) {
  showState(report.state, report.cause);
  byId("model").textContent = report.model ?? "";
  byId("about").textContent = `last ${Math.round(report.window_s)} s · version ${report.version}`;
  document.querySelector("main").hidden = false;
  if (!getSelection().isCollapsed) return; // somebody is copying a name or a problem
  const scrolled = () => [...document.querySelectorAll(".workers")];
  const offsets = scrolled().map((list) => [list.scrollLeft, list.scrollTop]);
  byId("cards").replaceChildren(...CARDS.map((each) => card(each, report)));
  byId("pools").replaceChildren(...report.pools.map(pool));
  scrolled().forEach((list, index) => list.scrollTo(...(offsets[index] ?? [0, 0])));
}

async function refresh() {
  const key = sessionStorage.getItem("twostroke-key");
  try {
    // Relative, so that it works under a gateway's path prefix.
    const reply = await fetch("status.json", {
      headers: key ? { Authorization: `Bearer ${key}` } : {},
      cache: "no-store",
      signal: AbortSignal.timeout(PATIENCE_MS),
    });
    if (reply.status === 401) return showState("locked", key && "The router does not accept that key.");
    if (reply.ok) show(await reply.json());
    else showState("unreachable", `The router answers with status ${reply.status}.`);
  } catch (error) {
    showState("unreachable", `The router does not answer: ${error.message}`);
  }
  setTimeout(refresh, POLL_MS);
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("twostroke-key", byId("key").value);
  byId("login").reset();
  showState("connecting");
  refresh();
});
refresh();

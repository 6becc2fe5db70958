// Rates and means, from the differences between the server's totals. NaN is "not known".

export const SPAN_MS = 60_000;
const MAX_STEP_MS = 5000;
const COUNTERS = ["succeeded", "failed", "batches"];

export class History {
  points = [];
  #last = null;

  add(time, totals) {
    const last = this.#last;
    this.#last = { time, totals };
    if (!last) return;
    const more = (name) => totals[name] - last.totals[name];
    const mean = (sum, count) => (more(count) ? more(sum) / more(count) : NaN);
    const seconds = (time - last.time) / 1000;
    // After a pause or a restart, a gap is truer than a line.
    const broken = time - last.time > MAX_STEP_MS || COUNTERS.some((name) => more(name) < 0);
    this.points = this.points.filter((point) => point.time >= time - SPAN_MS);
    this.points.push(broken ? { time } : {
      time,
      rate: (more("succeeded") + more("failed")) / seconds,
      failures: more("failed") / seconds,
      latency: mean("seconds", "succeeded"),
      queue: mean("queued", "succeeded"),
      batch: mean("rows", "batches"),
    });
  }
}

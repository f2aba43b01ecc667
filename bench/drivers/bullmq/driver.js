// The benchmark driver for BullMQ. Go package job describes what it reads and writes.
import { randomBytes } from "node:crypto";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";

import { Queue, Worker } from "bullmq";
import { Redis } from "ioredis";

/**
 * @typedef {object} Job
 * @property {string} task
 * @property {Partial<Record<string, number>>} [settings]
 * @property {string} url
 * @property {string} queue
 * @property {number} count
 * @property {number} callers
 * @property {number} batch
 * @property {number} perSecond
 * @property {number} bodySize
 * @property {number} minDelayMs
 * @property {number} maxDelayMs
 */

/** How long a run waits, with nothing arriving, for messages that are overdue. */
const patienceMs = 30_000;
const numberWidth = 8;
const filler = randomBytes(1 << 19).toString("hex");

/** The wall clock, with fractions of a millisecond, and never behind the one that BullMQ reads. */
const now = () => Math.max(Date.now(), performance.timeOrigin + performance.now());

/** @param {Job} job */
const randomDelay = (job) => job.minDelayMs + Math.random() * (job.maxDelayMs - job.minDelayMs);

/** @param {Job} job */
const connect = (job) =>
  new Redis(job.url, { maxRetriesPerRequest: null, enableAutoPipelining: Boolean(job.settings?.enableAutoPipelining) });

/**
 * @param {Job} job
 * @param {number} number
 * @param {number} due
 */
function message(job, number, due) {
  const from = Math.floor(Math.random() * (filler.length - job.bodySize));
  const data = String(number).padEnd(numberWidth) + filler.slice(from, from + job.bodySize - numberWidth);
  const timestamp = Date.now();
  const delay = Math.max(Math.ceil(due) - timestamp, 0);
  // These are the options of BullMQ's debounce mode, in which a job takes the place of a delayed one with its ID.
  const debounce = job.task === "setTimers" && { deduplication: { id: `chat-${number}`, ttl: delay, extend: true, replace: true } };
  return { name: "b", data, opts: { timestamp, delay, ...debounce } };
}

/** Consumes numbered messages, and notes when each first came. */
class Receiver {
  duplicated = 0;
  warm = false;

  /** @param {Job} job */
  constructor(job) {
    this.arrivals = new Float64Array(job.count);
    this.missing = job.count;
    const { workers = 1, concurrency = 1, removeOnComplete } = job.settings ?? {};
    this.connection = connect(job);
    const options = { connection: this.connection, concurrency, ...(removeOnComplete && { removeOnComplete: { count: 0 } }) };
    /** @param {{data: string}} due */
    const handle = ({ data }) => Promise.resolve(this.note(Number(data.slice(0, numberWidth))));
    this.workers = Array.from({ length: workers }, () => new Worker(job.queue, handle, options));
  }

  /** @param {number} number */
  note(number) {
    if (number < 0) {
      this.warm = true;
    } else if (this.arrivals[number]) {
      this.duplicated++;
    } else {
      this.arrivals[number] = now();
      this.missing--;
    }
  }

  /**
   * Waits until done, or until nothing has come for too long.
   * @param {() => boolean} done
   */
  async until(done) {
    for (let missing = this.missing, since = now(); !done() && now() - since < patienceMs; await sleep(50)) {
      if (missing !== this.missing) {
        [missing, since] = [this.missing, now()];
      }
    }
  }

  async finish() {
    await this.until(() => this.missing === 0);
    await Promise.all(this.workers.map((worker) => worker.close()));
    await this.connection.quit();
    return { lost: this.missing, duplicated: this.duplicated };
  }
}

/**
 * @param {Job} job
 * @param {Queue<string>} queue
 */
async function publish(job, queue) {
  let taken = 0;
  const caller = async () => {
    while (taken < job.count) {
      const messages = [];
      while (messages.length < job.batch && taken < job.count) {
        messages.push(message(job, taken++, now() + randomDelay(job)));
      }
      const [{ name, data, opts }] = messages;
      await (job.batch === 1 ? queue.add(name, data, opts) : queue.addBulk(messages));
    }
  };
  const began = now();
  await Promise.all(Array.from({ length: job.callers }, caller));
  return { perSecond: (job.count * 1000) / (now() - began) };
}

/** @param {Job} job */
async function drain(job) {
  const receiver = new Receiver(job);
  const faults = await receiver.finish();
  const arrivals = receiver.arrivals.filter(Boolean).sort();
  return { ...faults, perSecond: ((arrivals.length - 1) * 1000) / (arrivals[arrivals.length - 1] - arrivals[0]) };
}

/**
 * @param {Job} job
 * @param {Queue<string>} queue
 */
async function lateness(job, queue) {
  const receiver = new Receiver(job);
  await queue.addBulk([message(job, -1, now() + job.maxDelayMs)]);
  await receiver.until(() => receiver.warm);

  /** @type {number[]} */
  const dues = [];
  const calls = [];
  const began = now();
  for (let number = 0; number < job.count; number++) {
    const offered = began + (number * 1000) / job.perSecond;
    if (offered > now()) {
      await sleep(offered - now());
    }
    dues.push(Math.ceil(offered + randomDelay(job)));
    const { name, data, opts } = message(job, number, dues[number]);
    calls.push(queue.add(name, data, opts));
  }
  await Promise.all(calls);
  const faults = await receiver.finish();
  const lateMs = dues.flatMap((due, number) => (receiver.arrivals[number] ? [receiver.arrivals[number] - due] : []));
  return { ...faults, lateMs, early: lateMs.filter((late) => late < 0).length };
}

/** @type {Partial<Record<string, (job: Job, queue: Queue<string>) => Promise<object>>>} */
const tasks = {
  version: async (_, queue) => ({ version: (await queue.getVersion())?.replace("bullmq:", "") }),
  publish,
  setTimers: publish,
  countWaiting: async (_, queue) => ({ waiting: await queue.getDelayedCount() }),
  drain,
  lateness,
};

/** @param {Job} job */
async function run(job) {
  const task = tasks[job.task];
  if (!task) {
    throw new Error(`unknown task ${job.task}`);
  }
  const connection = connect(job);
  const maxLen = job.settings?.eventsMaxLen;
  /** @type {Queue<string>} */
  const queue = new Queue(job.queue, { connection, ...(maxLen !== undefined && { streams: { events: { maxLen } } }) });
  try {
    await queue.waitUntilReady();
    return await task(job, queue);
  } finally {
    await queue.close();
    await connection.quit();
  }
}

for await (const line of createInterface({ input: process.stdin })) {
  /** @type {unknown} */
  const job = JSON.parse(line);
  console.log(JSON.stringify(await run(/** @type {Job} */ (job)).catch((error) => ({ error: String(error) }))));
}

// Prepare a sandbox once, fork it, pause a child, and snapshot another.
// Run it from this folder.

import assert from "node:assert/strict";
import { readFile } from "node:fs/promises";
import { createInterface } from "node:readline/promises";
import { parseArgs } from "node:util";

import { Sandbox } from "e2b";

const { values: options } = parseArgs({
  options: {
    children: { type: "string", default: "16" },
    restart: { type: "boolean", default: false }, // stop for a restart
  },
});
const count = Number(options.children);
const timeoutMs = 1_800_000;
assert(
  process.env.E2B_API_URL && process.env.E2B_SANDBOX_URL,
  "Export the lines that `aenv env` prints first.",
);

async function run(sandbox: Sandbox, command: string): Promise<string> {
  return (await sandbox.commands.run(command)).stdout;
}

/** What a sandbox remembers, and what its repository holds. */
function stateOf(sandbox: Sandbox): Promise<string> {
  return run(sandbox, "curl -s 127.0.0.1:7000; echo; git -C repo log --format=%s; cat repo/task.txt");
}

/** Checks a guest's clock and id, and returns its shape and bytes from its kernel's generator. */
async function probe(sandbox: Sandbox): Promise<{ shape: string; random: string }> {
  const askedAt = Date.now();
  const output = await run(
    sandbox,
    'echo -n "$EPOCHREALTIME|$(nproc) $(head -1 /proc/meminfo)|$E2B_SANDBOX_ID|$SRANDOM$SRANDOM"',
  );
  const [clock, shape, id, random] = output.split("|");
  const guestTime = Number(clock) * 1000;
  assert(askedAt - 2000 < guestTime && guestTime < Date.now() + 2000, `the clock says ${clock}`);
  assert.equal(id, sandbox.sandboxId);
  return { shape, random };
}

/** Maps over sandboxes, four at a time. */
async function each<T>(sandboxes: Sandbox[], step: (sandbox: Sandbox) => Promise<T>): Promise<T[]> {
  const results: T[] = [];
  for (let i = 0; i < sandboxes.length; i += 4) {
    results.push(...(await Promise.all(sandboxes.slice(i, i + 4).map(step))));
  }
  return results;
}

// A git repository, and a process whose state is only in memory.
const source = await Sandbox.create({ timeoutMs });
await source.files.write("task.txt", "solve me\n");
await source.files.write("memory_server.py", await readFile("memory_server.py", "utf8"));
await run(
  source,
  `git init -q repo && cd repo && mv ../task.txt . && git add . &&
   git -c user.name=example -c user.email=example@localhost commit -qm 'Add the task' &&
   python ~/memory_server.py >/dev/null 2>&1`,
);
const state = await stateOf(source);
console.log("prepared", source.sandboxId);

// The source's open streams carry on through a fork.
const stream = await source.commands.run("cat", { background: true, stdin: true, timeoutMs: 0 });
await source.commands.sendStdin(stream.pid, "before\n");
const children = (await source.fork({ count, timeoutMs })).map((result) => {
  if (result instanceof Error) throw result;
  return result;
});
await source.commands.sendStdin(stream.pid, "after\n");
await source.commands.closeStdin(stream.pid);
assert.equal((await stream.wait()).stdout, "before\nafter\n");
console.log("forked", children.length, "children");

// Each has the source's shape, and its own id, tokens and randomness.
const family = [source, ...children];
const probes = await each(family, probe);
assert.equal(new Set(probes.map((p) => p.shape)).size, 1);
for (const values of [
  family.map((s) => s.sandboxId),
  await each(family, (s) => s.downloadUrl("task.txt")),
  family.map((s) => s.trafficAccessToken),
  probes.map((p) => p.random),
]) {
  assert.equal(new Set(values).size, count + 1);
}

// Each starts from the source's state, and then goes its own way.
assert.deepEqual(await each(children, stateOf), Array(count).fill(state));
await each(children, (c) =>
  run(c, `curl -so /dev/null 127.0.0.1:7000/${c.sandboxId} && echo ${c.sandboxId} >>repo/task.txt`),
);
const states = await each(children, stateOf);
assert.deepEqual(
  states,
  children.map((c) => `${state.replace("\n", ` ${c.sandboxId}\n`)}${c.sandboxId}\n`),
);
assert.equal(await stateOf(source), state);
console.log("each child diverged alone");

const [sleeper, winner, ...others] = children;
await each(others, (c) => c.kill());

await sleeper.pause();
if (options.restart) {
  const terminal = createInterface({ input: process.stdin, output: process.stdout });
  await terminal.question("Restart the server, then press Enter.\n");
  terminal.close();
}
assert.equal((await sleeper.getInfo()).state, "paused");
const resumed = await Sandbox.connect(sleeper.sandboxId);
assert.equal(await stateOf(resumed), states[0]);
await probe(resumed);
console.log("resumed", resumed.sandboxId, "with its process alive");

const { snapshotId } = await winner.createSnapshot();
await winner.kill();
const clone = await Sandbox.create(snapshotId);
assert.equal(await stateOf(clone), states[1]);
console.log("created", clone.sandboxId, "from", snapshotId);

await each([source, resumed, clone], (s) => s.kill());
await Sandbox.deleteSnapshot(snapshotId);

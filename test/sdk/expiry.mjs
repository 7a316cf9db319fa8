// Takes a bare create to its expiry. With "hurry" the deadline is brought
// forward instead of waited for.

import assert from "node:assert/strict";
import { setTimeout } from "node:timers/promises";

import { Sandbox } from "e2b";

const sandbox = await Sandbox.create();
const info = await sandbox.getInfo();
assert.equal(info.endAt - info.startedAt, 300_000);
assert.equal(info.lifecycle.onTimeout, "pause");
await sandbox.files.write("/dev/shm/note", "still here");
if (process.argv.includes("hurry")) await sandbox.setTimeout(2000);
const deadline = (await sandbox.getInfo()).endAt.getTime();

while ((await sandbox.getInfo()).state === "running") {
  assert(Date.now() < deadline + 120_000, "it never expired");
  await setTimeout(500);
}
assert(Date.now() >= deadline, "it expired early");
assert.equal(await sandbox.isRunning(), false);

await sandbox.connect();
assert.equal(await sandbox.files.read("/dev/shm/note"), "still here");
assert.equal(await sandbox.kill(), true);

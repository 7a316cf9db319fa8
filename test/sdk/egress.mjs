// Sets and clears a policy. The arguments are two hosts' addresses.

import assert from "node:assert/strict";

import { ALL_TRAFFIC, Sandbox } from "e2b";

const [site, other] = process.argv.slice(-2);
const sandbox = await Sandbox.create({ network: { allowOut: [`${site}/24`], denyOut: [ALL_TRAFFIC] } });
const script = `for t in ${site} ${other}; do curl -s -o /dev/null --max-time 60 http://$t && echo $t; done; true`;
const reached = async () => (await sandbox.commands.run(script, { timeoutMs: 300_000 })).stdout.trim().split("\n");

assert.deepEqual(await reached(), [site]);
await assert.rejects(sandbox.updateNetwork({ allowOut: ["site.test"] }), /ALL_TRAFFIC/);
assert.deepEqual((await sandbox.getInfo()).network.allowOut, [`${site}/24`]);
await sandbox.updateNetwork({});
assert.deepEqual(await reached(), [site, other]);
await sandbox.kill();

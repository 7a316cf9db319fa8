// Uses a server known only by its API's URL. The last argument is a sandbox that
// serves port 8080.

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";

import { Sandbox } from "e2b";

const domain = process.env.E2B_API_URL.replace("https://api.", "");
const read = async (url) => (await fetch(url)).text();

const sandbox = await Sandbox.create({ timeoutMs: 1_800_000 });
assert.equal(sandbox.sandboxDomain, domain);
const data = randomBytes(1 << 20);
await sandbox.files.write("data", new Blob([data]));
assert.equal((await sandbox.commands.run("cp data copy; wc -c <copy")).stdout, "1048576\n");
assert(data.equals(await sandbox.files.read("copy", { format: "bytes" })));

const url = await sandbox.uploadUrl("a b.txt");
assert(url.startsWith(`https://49983-${sandbox.sandboxId}.${domain}/`), url);
await fetch(url, { method: "POST", body: "signed", headers: { "Content-Type": "application/octet-stream" } });
assert.equal(await read(await sandbox.downloadUrl("a b.txt")), "signed");
assert.equal(await sandbox.kill(), true);
assert.equal(await sandbox.isRunning(), false);

const host = (await Sandbox.connect(process.argv.at(-1))).getHost(8080);
const seen = await read(`https://${host}/page`);
assert(seen.includes(`\nhost: ${host}\n`), seen);

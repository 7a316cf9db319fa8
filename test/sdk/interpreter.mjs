// One case of each call that the code interpreter's SDK makes.

import assert from "node:assert/strict";

import { Sandbox } from "@e2b/code-interpreter";

const patient = { timeoutMs: 600_000, requestTimeoutMs: 600_000 };
const sandbox = await Sandbox.create({ ...patient, envs: { KEPT: "é" } });
const run = (code, options) => sandbox.runCode(code, { ...patient, ...options });

const lines = [];
const first = await run("import os; print(os.environ['KEPT'] * 100000); v = 6; os.environ['ONCE']", {
  envs: { ONCE: "😀" },
  onStdout: (message) => lines.push(message.line),
});
assert.equal(first.text, "😀");
assert.equal(lines.join(""), "é".repeat(100000) + "\n");

const [frame, figure] = (
  await run(`
import pandas
frame = pandas.DataFrame({"a": [1, None]})
display(frame)
frame.plot.bar();`)
).results;
assert.deepEqual(frame.data, { a: [1, null] });
assert.equal(Buffer.from(figure.png, "base64").toString("latin1", 1, 4), "PNG");
assert.equal(figure.chart.type, "bar");

assert.equal((await run("1 / 0")).error.name, "ZeroDivisionError");
await assert.rejects(run("1", { language: "js" }), /400|not supported/);
await assert.rejects(run("import time; time.sleep(3000)", { timeoutMs: 1000 }), { name: "TimeoutError" });
assert.equal((await run("v * 7")).text, "42");

const context = await sandbox.createCodeContext({ ...patient, language: "bash", cwd: "/usr" });
assert.deepEqual((await sandbox.listCodeContexts()).at(-1), context);
assert.deepEqual((await run("pwd; cd /", { context })).logs.stdout, ["/usr\n"]);
await sandbox.restartCodeContext(context);
assert.deepEqual((await run("pwd", { context })).logs.stdout, ["/usr\n"]);
await sandbox.removeCodeContext(context);
await assert.rejects(run("pwd", { context }), { name: "NotFoundError" });
await sandbox.kill();
process.exit(0); // a refused runCode leaves its timer running

// Reads the metrics of the sandbox that is named, and asks for what aenv lacks.

import assert from "node:assert/strict";

import { Sandbox, Secret, Volume } from "e2b";

const id = process.argv.at(-1);
const sample = (await Sandbox.getMetrics(id)).at(-1);
assert(0 < sample.memUsed && sample.memUsed < sample.memTotal);
assert.deepEqual(await Sandbox.getMetrics(id, { start: sample.timestamp, end: sample.timestamp }), [sample]);

const token = Secret.iamToken({ audience: "test", tokenType: "JWT-SVID" });
const proxy = { egressProxy: { address: "127.0.0.1:1080" } };
for (const [feature, call] of [
  ["volumes", () => Volume.create("data")],
  ["volumes", () => Volume.connect("data")],
  ["volumes", () => Volume.destroy("data")],
  ["volumes", () => Volume.list()],
  ["volumeMounts", () => Sandbox.create({ volumeMounts: { "/data": "data" } })],
  ["secrets", () => Secret.create("name", "value")],
  ["secrets", () => Secret.exists("name")],
  ["secrets", () => Secret.destroy("name")],
  ["secrets", () => Secret.list().nextItems()],
  ["iam", () => Sandbox.create({ iam: { tokens: { test: token } } })],
  ["mcp", () => Sandbox.create({ mcp: {} })],
  ["mcp", () => Sandbox.create("base", { mcp: {} })],
  ["network.egressProxy", () => Sandbox.create({ network: proxy })],
  ["network.egressProxy", () => Sandbox.updateNetwork(id, proxy)],
]) {
  await assert.rejects(call, new RegExp(`aenv does not support ${feature}`), String(call));
}

// A client that needs only the .proto files: it builds a typed spec, has it compiled to ONNX, and runs the result.
//
//   npm install && node client.js [HOST:PORT]

import { createHash } from "node:crypto";
import { fileURLToPath } from "node:url";

import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";
import ort from "onnxruntime-node";

const definition = protoLoader.loadSync("modelkiln/v1/compiler.proto", {
  includeDirs: [fileURLToPath(new URL("../../proto", import.meta.url))],
  longs: String, // 64-bit integers do not fit in a JavaScript number.
  enums: String,
  defaults: true,
  oneofs: true,
});
const { ModelCompiler } = grpc.loadPackageDefinition(definition).modelkiln.v1;

const linear = (id, outFeatures) => ({
  id,
  component: { type: "Linear", params: [{ name: "out_features", value: { intValue: outFeatures } }] },
});

const spec = {
  version: 1,
  model: {
    name: "classifier",
    inputs: [{ name: "features", contract: { shape: { dims: [{ name: "B" }, { size: 4 }] } } }],
    nodes: [
      linear("hidden", 16),
      { id: "activated", expr: "hidden * tanh(softplus(hidden))" },
      linear("head", 3),
      { id: "normalized", expr: "softmax(head, -1)" },
    ],
    outputs: [{ name: "probabilities", value: "normalized" }],
  },
};

/** Follows one Compile call to its end, and returns the manifest and the files, each checked against its digest. */
async function compile(kiln, request) {
  const metadata = new grpc.Metadata();
  if (process.env.MODELKILN_TOKEN) metadata.set("authorization", `Bearer ${process.env.MODELKILN_TOKEN}`);
  const chunks = new Map();
  let manifest;
  for await (const reply of kiln.compile(request, metadata, { deadline: Date.now() + 600_000 })) {
    switch (reply.event) {
      case "report":
        reply.report.diagnostics.forEach(printDiagnostic);
        break;
      case "file": // A file that starts again replaces what came before.
        chunks.set(reply.file.name, []);
        break;
      case "chunk":
        chunks.get(reply.chunk.name).push(reply.chunk.data);
        break;
      case "result":
        reply.result.failures.forEach(printDiagnostic);
        manifest = reply.result.manifest;
        break;
    }
  }
  const files = new Map();
  for (const { name, digest } of manifest.files) {
    const content = Buffer.concat(chunks.get(name));
    if (`sha256:${createHash("sha256").update(content).digest("hex")}` !== digest) {
      throw new Error(`${name} does not have the digest ${digest}`);
    }
    files.set(name, content);
  }
  return { manifest, files };
}

function printDiagnostic({ code, fieldPath, message }) {
  console.error(`${code}: ${fieldPath}: ${message}`);
}

const address = process.argv[2] ?? process.env.MODELKILN_SERVER ?? "127.0.0.1:50051";
const kiln = new ModelCompiler(address, grpc.credentials.createInsecure(), { "grpc.max_receive_message_length": -1 });
try {
  const { manifest, files } = await compile(kiln, { source: { spec }, formats: ["onnx"], seed: "7" });
  const session = await ort.InferenceSession.create(files.get("model.onnx"));
  const features = new ort.Tensor("float32", [0.5, -1, 2, 0, 1, 1, -3, 0.25], [2, 4]);
  const { probabilities } = await session.run({ features });
  console.log(
    JSON.stringify({
      parameterCount: Number(manifest.parameterCount),
      shape: probabilities.dims,
      probabilities: Array.from(probabilities.data),
    }),
  );
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
} finally {
  kiln.close();
}

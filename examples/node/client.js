// A client that needs only the .proto files: it builds a typed spec, has it compiled to ONNX, and runs the result.
// Then it reads parts of the weights, as one rank of a sharded model would.
//
//   npm install && node client.js [HOST:PORT]

import { createHash } from "node:crypto";
import { fileURLToPath } from "node:url";
import { crc32 } from "node:zlib";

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

const metadata = new grpc.Metadata();
if (process.env.MODELKILN_TOKEN) metadata.set("authorization", `Bearer ${process.env.MODELKILN_TOKEN}`);

/** Follows one Compile call to its end, and returns the manifest and the files, each checked against its digest. */
async function compile(kiln, request) {
  const chunks = new Map();
  let result;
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
        result = reply.result;
        break;
    }
  }
  const { manifest, manifestDigest } = result;
  const files = new Map();
  for (const { name, digest } of manifest.files) {
    const content = Buffer.concat(chunks.get(name));
    if (`sha256:${createHash("sha256").update(content).digest("hex")}` !== digest) {
      throw new Error(`${name} does not have the digest ${digest}`);
    }
    files.set(name, content);
  }
  return { manifest, manifestDigest, files };
}

/** Returns the bytes of the request's boxes, end to end, each message checked against its offset and its CRC-32. */
async function readTensors(kiln, request) {
  const chunks = [];
  let received = 0;
  for await (const reply of kiln.readTensors(request, metadata, { deadline: Date.now() + 600_000 })) {
    if (Number(reply.offsetBytes) !== received || crc32(reply.data) !== reply.checksum) {
      throw new Error(`the tensors' bytes are damaged from offset ${received}`);
    }
    chunks.push(reply.data);
    received += reply.data.length;
  }
  return Buffer.concat(chunks);
}

function printDiagnostic({ code, fieldPath, message }) {
  console.error(`${code}: ${fieldPath}: ${message}`);
}

const address = process.argv[2] ?? process.env.MODELKILN_SERVER ?? "127.0.0.1:50051";
const kiln = new ModelCompiler(address, grpc.credentials.createInsecure(), { "grpc.max_receive_message_length": -1 });
try {
  const request = { source: { spec }, formats: ["onnx", "recipe"], seed: "7" };
  const { manifest, manifestDigest, files } = await compile(kiln, request);
  const session = await ort.InferenceSession.create(files.get("model.onnx"));
  const features = new ort.Tensor("float32", [0.5, -1, 2, 0, 1, 1, -3, 0.25], [2, 4]);
  const { probabilities } = await session.run({ features });

  const boxes = [
    { name: "head.weight", ranges: [{ start: 0, stop: 3 }, { start: 8, stop: 16 }] }, // 3 rows, the last 8 columns.
    { name: "hidden.bias" },
  ];
  const bytes = await readTensors(kiln, { manifestDigest, boxes });
  const values = Array.from({ length: bytes.length / 4 }, (_, i) => bytes.readFloatLE(4 * i));

  console.log(
    JSON.stringify({
      parameterCount: Number(manifest.parameterCount),
      shape: probabilities.dims,
      probabilities: Array.from(probabilities.data),
      headColumns: values.slice(0, 3 * 8),
      hiddenBias: values.slice(3 * 8),
    }),
  );
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
} finally {
  kiln.close();
}

// Makes a seeded tensor's bytes from a build's recipe, with no server. The names are those of recipe.proto.
//
//   node recipe.js out/recipe.binpb TENSOR [FIRST COUNT] > elements.bin

import { createCipheriv, createHash } from "node:crypto";
import { readFileSync } from "node:fs";
import { pipeline } from "node:stream/promises";
import { fileURLToPath } from "node:url";
import { crc32 } from "node:zlib";

import protoLoader from "@grpc/proto-loader";

const { abs, fround, max, min, sqrt, trunc } = Math;
const clamp = (x, low, high) => (x < low ? low : x > high ? high : x); // Math.min could turn +0 into -0.
const roundToEven = (x) => x + 1.5 * 2 ** 52 - 1.5 * 2 ** 52; // Doubles of that size have no fraction.

const scratch = new DataView(new ArrayBuffer(4));
const bitsOf = (x) => (scratch.setFloat32(0, x), scratch.getUint32(0));
const knot = (k) => (scratch.setUint32(0, k << 16), scratch.getFloat32(0));

function float16Bits(x) {
  const bits = bitsOf(x);
  const exponent = max(((bits >>> 23) & 0xff) - 127, -14);
  const magnitude = (exponent + 14) * 1024 + roundToEven(abs(fround(x)) * 2 ** (10 - exponent));
  return Number.isNaN(x) ? 0x7e00 : ((bits >>> 16) & 0x8000) | min(magnitude, 0x7c00);
}

// Each dtype's size, and how to write a number in it.
const DTYPES = {
  float64: [8, (out, x, at) => out.writeDoubleLE(x, at)],
  float32: [4, (out, x, at) => out.writeFloatLE(x, at)],
  float16: [2, (out, x, at) => out.writeUInt16LE(float16Bits(x), at)],
  bfloat16: [2, (out, x, at) => out.writeUInt16LE(Number.isNaN(x) ? 0x7fc0 : roundToEven(bitsOf(x) / 2 ** 16), at)],
  int64: [8, (out, x, at) => out.writeBigInt64LE(BigInt(trunc(x)), at)],
  int32: [4, (out, x, at) => out.writeInt32LE(trunc(x), at)],
  int16: [2, (out, x, at) => out.writeInt16LE(trunc(x), at)],
  int8: [1, (out, x, at) => out.writeInt8(trunc(x), at)],
  uint8: [1, (out, x, at) => out.writeUInt8(trunc(x), at)],
  bool: [1, (out, x, at) => out.writeUInt8(x === 0 ? 0 : 1, at)],
};

/** Math.exp will not do: its last bit differs from one library to the next. */
function exp(x) {
  const n = roundToEven(x / 0.6931471805599453);
  const y = x - n * 0.6931471805599453;
  let s = 1;
  for (let t = 12; t >= 1; t--) s = 1 + (s * y) / t;
  return s * 2 ** n;
}

/** Makes the table of straight lines, and returns the function from r to `draw`. */
function table(peak, below, above) {
  const reach = 80 / (sqrt(peak * peak + 80) + abs(peak));
  const [a, b] = [-min(below, reach), min(above, reach)];
  const grid = Array.from({ length: 16385 }, (_, j) => a + j * ((b - a) / 16384));
  const mass = grid.slice(1).map((next, j) => (grid[j] + next) / 2).map((m) => exp(-m * (m / 2 + peak)));
  const [slope, intercept] = [new Float32Array(0x10000), new Float32Array(0x10000)];
  for (const negative of [0, 0x8000]) {
    const sum = [0];
    mass.forEach((each, j) => sum.push(sum[j] + each));
    let j = 0; // Q is asked for rising p, so its search goes on from where it stopped.
    const Q = (p) => {
      const w = p * sum[16384];
      while (sum[j + 1] < w) j++;
      return grid[j] + ((w - sum[j]) / mass[j]) * (grid[j + 1] - grid[j]);
    };
    for (let k = 0x3f80; k <= 0x4f00; k++) {
      const start = Q(knot(k) / 2 ** 32);
      const d = (Q(knot(k + 1) / 2 ** 32) - start) / (knot(k + 1) - knot(k));
      slope[k + negative] = negative ? -d : d;
      intercept[k + negative] = start - d * knot(k);
    }
    grid.reverse();
    mass.reverse();
  }
  intercept[0] = intercept[0x3f80] + slope[0x3f80];
  return (r) => {
    const k = bitsOf(r) >>> 16;
    return fround(fround(fround(r) * slope[k]) + intercept[k]);
  };
}

function distribution(initialiser) {
  const { mean, std, low, high } = initialiser[initialiser.kind] ?? {};
  switch (initialiser.kind) {
    case "constant":
      return { constant: initialiser.constant };
    case "uniform":
      return { draw: (r) => r >> 8, scale: (high / 2 - low / 2) / 2 ** 23, shift: low / 2 + high / 2 };
    case "normal":
      return { draw: table(0, Infinity, Infinity), scale: std, shift: mean };
    case "truncatedNormal": {
      const [shift, u] = [clamp(mean, low, high), std || Infinity];
      const draw = table(clamp((shift - mean) / u, -1e15, 1e15), (shift - low) / u, (high - shift) / u);
      return { draw, scale: std, shift, low, high };
    }
    default:
      throw new Error("this kind of initialiser is unknown: use ReadTensors");
  }
}

/** The r of `count` elements, four bytes each. */
function randomBits(seed, name, first, count) {
  const [seedBytes, counter, skipped] = [Buffer.alloc(8), Buffer.alloc(16), 4 * (first % 4)];
  seedBytes.writeBigUInt64LE(BigInt(seed));
  counter.writeBigUInt64BE(BigInt(first) / 4n, 8);
  const key = createHash("sha256").update(seedBytes).update(name).digest().subarray(0, 16);
  return createCipheriv("aes-128-ctr", key, counter).update(Buffer.alloc(skipped + 4 * count)).subarray(skipped);
}

/** One element for each r. A float32 sum or product is the double one, rounded again. */
function elements({ constant, draw, scale, shift, low = -Infinity, high = Infinity }, dtype, random) {
  if (!Object.hasOwn(DTYPES, dtype)) throw new Error(`the dtype ${dtype} is unknown: use ReadTensors`);
  const [size, write] = DTYPES[dtype];
  const round = dtype === "float64" ? (x) => x : fround;
  const valueOf = (r) => {
    const scaled = round(draw(r) * round(scale));
    return clamp(shift === 0 ? scaled : round(scaled + round(shift)), round(low), round(high));
  };
  const out = Buffer.alloc((random.length / 4) * size);
  for (let i = 0; i < random.length / 4; i++) write(out, constant ?? valueOf(random.readInt32LE(4 * i)), i * size);
  return out;
}

function* tensorBytes(recipe, name, range) {
  if (recipe.recipeVersion !== 1) throw new Error(`recipe version ${recipe.recipeVersion} is unknown: use ReadTensors`);
  const tensor = recipe.tensors.find((each) => each.name === name || each.aliases.includes(name));
  if (!tensor) throw new Error(`the recipe has no tensor named ${name}`);
  if (!tensor.seeded) throw new Error(`${name} is ${tensor.stored ? "stored, " : ""}not seeded: use ReadTensors`);
  const total = tensor.shape.reduce((product, size) => product * Number(size), 1);
  const [first, count] = range.length ? range.map(Number) : [0, total];
  if (first + count > total) throw new Error(`${name} has only ${total} elements`);

  const initialiser = recipe.initialisers[tensor.seeded.initialiser];
  const made = distribution(initialiser);
  const known = (dtype, length) => elements(made, dtype, randomBits(recipe.seed, "", 0, length));
  const checksum = crc32(Buffer.concat([known(initialiser.dtype, 1024), known("float32", 1024)]));
  if (!known(initialiser.dtype, 8).equals(initialiser.knownValues) || checksum !== initialiser.knownChecksum) {
    throw new Error(`the known values of ${name}'s initialiser differ from those made here: use ReadTensors`);
  }

  for (let start = first; start < first + count; start += 2 ** 16) {
    const length = min(2 ** 16, first + count - start);
    const bytes = elements(made, tensor.dtype, randomBits(recipe.seed, tensor.name, start, length));
    if (tensor.seeded.zeroRow !== undefined) {
      const [row, width] = [Number(tensor.seeded.zeroRow), total / Number(tensor.shape[0])];
      const byteOf = (element) => clamp(element - start, 0, length) * (bytes.length / length);
      bytes.fill(0, byteOf(row * width), byteOf((row + 1) * width));
    }
    yield bytes;
  }
}

try {
  const [path, name, ...range] = process.argv.slice(2);
  if (name === undefined || !/^(\d+ \d+)?$/.test(range.join(" "))) {
    throw new Error("usage: node recipe.js RECIPE TENSOR [FIRST COUNT]");
  }
  const proto = fileURLToPath(new URL("../../proto/modelkiln/v1/recipe.proto", import.meta.url));
  const Recipe = protoLoader.loadSync(proto, { longs: String, defaults: true, oneofs: true })["modelkiln.v1.Recipe"];
  await pipeline(tensorBytes(Recipe.deserialize(readFileSync(path)), name, range), process.stdout, { end: false });
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
}

// Numbers and times, as people read them. Each function gives "" for a missing value.

const orEmpty = write => (value, ...more) => value == null ? "" : write(value, ...more);
const threeDigits = value => Number(value.toPrecision(3));
const NUMBER = new Intl.NumberFormat("en", {maximumFractionDigits: 12});
const figure = orEmpty(value => NUMBER.format(threeDigits(value)));
const count = (number, noun) => `${NUMBER.format(number)} ${noun}${number === 1 ? "" : "s"}`;
const percent = orEmpty(share => `${share < 0.1 ? NUMBER.format(Number((100 * share).toPrecision(2))) : Math.round(100 * share)}%`);
const shorten = (text, most) => text.length > most ? text.slice(0, most - 1) + "…" : text;

// `units` are [name, size], the largest first.
function scaled(value, units) {
  const [name, size] = units.find(([, size]) => threeDigits(value / size) >= 1) ?? units.at(-1);
  return `${figure(value / size)} ${name}`;
}

const duration = orEmpty(seconds => scaled(seconds, [["h", 3600], ["min", 60], ["s", 1], ["ms", 1e-3], ["µs", 1e-6], ["ns", 1e-9]]));
const bytes = orEmpty(value => scaled(value, [["TiB", 2 ** 40], ["GiB", 2 ** 30], ["MiB", 2 ** 20], ["KiB", 2 ** 10], ["B", 1]]));

const PREFIXES = [["P", 1e15], ["T", 1e12], ["G", 1e9], ["M", 1e6], ["k", 1e3], ["", 1]];
// 51000 "GFLOP/s" becomes "51 TFLOP/s". A plugin's unit stays as it is: its first letter may be no prefix.
const rate = orEmpty((value, unit) => {
  const [, prefix, base] = /^([kMGT]?)((?:FLOP|B|pairs|samples)\/s)$/.exec(unit) ?? [];
  if (!base) return `${figure(value)} ${unit ?? ""}`.trim();
  return scaled(value * new Map(PREFIXES).get(prefix), PREFIXES.map(([name, size]) => [name + base, size]));
});

// As `--size` takes it.
const bareSize = size => size >= 2 ** 16 && 2 ** Math.round(Math.log2(size)) === size ? `2^${Math.round(Math.log2(size))}` : NUMBER.format(size);
const sizeIn = (kernelClass, size) => `${bareSize(size)} ${kernelClass.size_unit}`.trim();

const isoTime = second => new Date(second * 1000).toISOString();
const when = orEmpty(second => `${isoTime(second).slice(0, 16).replace("T", " ")} UTC`);
const ageOf = second => Date.now() / 1000 - second;
const ago = orEmpty(second => {
  const age = ageOf(second), unit = [["day", 86400], ["hour", 3600], ["minute", 60]].find(([, size]) => age >= size);
  return unit ? `${count(Math.floor(age / unit[1]), unit[0])} ago` : "just now";
});

function median(values) {
  const sorted = values.toSorted((a, b) => a - b);
  return sorted.length ? (sorted[sorted.length - 1 >> 1] + sorted[sorted.length >> 1]) / 2 : null;
}

// Numbers and names, spelled as in the terminal.

export const KIB = 2 ** 10;
export const MIB = 2 ** 20;
export const GIB = 2 ** 30;

/** @param {number} bytes */
export function size(bytes) {
  if (bytes < KIB) return `${bytes} B`;
  if (bytes < MIB) return `${Math.round(bytes / KIB)} KiB`;
  if (bytes < 10 * MIB && bytes % MIB !== 0) return `${(bytes / MIB).toFixed(1)} MiB`;
  return bytes < 10 * GIB ? `${Math.round(bytes / MIB)} MiB` : `${(bytes / GIB).toFixed(2)} GiB`;
}

/**
 * A size in the unit that `largest` has, so that a column has one unit.
 * @param {number} bytes
 * @param {number} largest
 */
export function sizeLike(bytes, largest) {
  if (largest < 10 * MIB) return size(bytes);
  const [unit, name, digits] = largest < 10 * GIB ? [MIB, "MiB", 0] : [GIB, "GiB", 2];
  const figure = (bytes / unit).toFixed(digits);
  return bytes > 0 && Number(figure) === 0 ? `< ${10 ** -digits} ${name}` : `${figure} ${name}`;
}

/** @param {number} number */
export function count(number) {
  return number.toLocaleString("en-US");
}

/**
 * @param {number} seconds
 * @param {number} precision the smallest difference that must show, in seconds
 */
export function duration(seconds, precision) {
  const digits = Math.min(5, Math.max(0, Math.ceil(-Math.log10(precision))));
  if (seconds < 600) return `${seconds.toFixed(digits)} s`;
  const rounded = Number(seconds.toFixed(digits));
  const minutes = String(Math.floor(rounded / 60) % 60).padStart(2, "0");
  const rest = (rounded % 60).toFixed(digits).padStart(digits > 0 ? digits + 3 : 2, "0");
  return `${Math.floor(rounded / 3600)}:${minutes}:${rest}`;
}

/** @param {string} device */
export function deviceName(device) {
  return device === "cpu" ? "CPU" : device.replace("gpu:", "GPU ");
}

/** @param {Place} place */
export function placeName(place) {
  return `${place.file.slice(place.file.lastIndexOf("/") + 1)}:${place.line}`;
}

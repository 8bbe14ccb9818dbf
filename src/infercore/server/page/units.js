// Sizes and times, as people read them.

export function size(bytes) {
  return bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${Math.ceil(bytes / 2 ** 20)} MiB`;
}

export function milliseconds(seconds) {
  return `${(1000 * seconds).toFixed(seconds < 0.001 ? 2 : 1)} ms`;
}

// A retry or an edit keeps what it replaces. Each function returns new messages, and leaves the old as they were.
//
// A chat's `messages` are those that are shown. One that has other versions holds them in `others`, each with the
// messages that followed it, and has its own place among them as `rank`.

/** Returns every version of the conversation from an index on. */
function versionsAt(messages, index) {
  if (index >= messages.length) return { tails: [], rank: 0 };
  const { others = [], rank = 0, ...message } = messages[index];
  return { tails: others.toSpliced(rank, 0, [message, ...messages.slice(index + 1)]), rank };
}

function joined(messages, index, tails, rank) {
  if (tails.length < 2) return [...messages.slice(0, index), ...tails.flat()];
  const [first, ...rest] = tails[rank];
  return [...messages.slice(0, index), { ...first, others: tails.toSpliced(rank, 1), rank }, ...rest];
}

/** `tail` becomes the newest version from the index on. */
export function branched(messages, index, tail) {
  const { tails } = versionsAt(messages, index);
  return joined(messages, index, [...tails, tail], tails.length);
}

/** The messages after it go with the new version. */
export function reworded(messages, index, message) {
  return branched(messages.slice(0, index + 1), index, [message, ...messages.slice(index + 1)]);
}

export function switched(messages, index, step) {
  const { tails, rank } = versionsAt(messages, index);
  return joined(messages, index, tails, Math.min(Math.max(rank + step, 0), tails.length - 1));
}

/** Only that one message goes. Its other versions stay, and so do those of the next. */
export function without(messages, index) {
  const own = versionsAt(messages, index);
  const next = versionsAt(messages, index + 1);
  const tails = own.tails.toSpliced(own.rank, 1, ...next.tails);
  return joined(messages, index, tails, Math.min(own.rank + next.rank, tails.length - 1));
}

/** How many of the oldest messages the model is not sent: those up to the one that `isCut`. */
export const leftOutCount = (messages) => messages.findLastIndex(({ isCut }) => isCut) + 1;

// What the browser keeps. Each record has a key of its own, so that two tabs do not overwrite each other's chats.
//
// infercore.chat.ID   {version: 2, id, updated, model?, messages}. Version 1 is the same, with fewer fields.
//   a message         {role, content, reasoning?, remark?, error?, isCut?, heartbeat?, others?, rank?}
// infercore.draft.ID  {version: 1, text, edit?: {index, original, text}}
// infercore.settings  {version: 1, system, sampling: {CONTROL: number}}
//
// A record that is damaged, or of a later version, is not shown and not touched.

import { byId } from "./dom.js";

const VERSIONS = { chat: 2, draft: 1, settings: 1 };
const CHAT = "infercore.chat.";
const DRAFT = "infercore.draft.";
const SETTINGS = "infercore.settings";
const unsaved = new Map(); // records that the storage refused, by key

export function newChat() {
  const id = [...crypto.getRandomValues(new Uint32Array(3))].map((part) => part.toString(36)).join("");
  return { id, updated: Date.now(), messages: [] };
}

export function savedChat(id) {
  const record = read(CHAT + id);
  return isChat(record) ? record : null;
}

/** The newest first. */
export function savedChats() {
  const keys = new Set([...(attempt(() => Object.keys(localStorage)) ?? []), ...unsaved.keys()]);
  return [...keys].map(chatIdOf).map(savedChat).filter(Boolean).sort((a, b) => b.updated - a.updated);
}

export const saveChat = (chat) => write(CHAT + chat.id, chat.messages.length ? chat : null);
export const chatIdOf = (key) => (key?.startsWith(CHAT) ? key.slice(CHAT.length) : null);
export const titleOf = (chat) => chat.messages[0].content.trim().slice(0, 80) || "Untitled";

export function deleteChat(id) {
  write(DRAFT + id, null);
  write(CHAT + id, null);
}

/** Chats with no message yet are not stored, so they share one draft. */
export const draftIdOf = (chat) => (chat.messages.length ? chat.id : "new");
export const savedDraft = (id) => ({ text: "", ...read(DRAFT + id) });

export function changeDraft(id, changes) {
  const draft = { ...savedDraft(id), ...changes };
  write(DRAFT + id, draft.text || draft.edit ? draft : null);
}

/** Puts text before whatever the draft has. */
export function addToDraft(id, text) {
  changeDraft(id, { text: [text, savedDraft(id).text].filter(Boolean).join("\n\n") });
}

export const savedSettings = () => ({ system: "", sampling: {}, ...read(SETTINGS) });
export const saveSettings = (settings) => write(SETTINGS, settings);

/** What lasts only as long as the tab: the API key, the open chat, and the model last chosen. */
export const recall = (name) => attempt(() => sessionStorage.getItem(`infercore.${name}`));
export const remember = (name, text) => attempt(() => sessionStorage.setItem(`infercore.${name}`, text));

function isChat(record) {
  const isMessage = (message) => typeof message?.content === "string" && ["user", "assistant"].includes(message.role);
  return Array.isArray(record?.messages) && record.messages.length > 0 && record.messages.every(isMessage);
}

const stored = (key) => attempt(() => JSON.parse(localStorage.getItem(key)));
const versionFor = (key) => VERSIONS[key.split(".")[1]];

function read(key) {
  const record = unsaved.get(key) ?? stored(key);
  return record?.version <= versionFor(key) ? record : null;
}

/** With no record, it removes the key. */
function write(changed, record) {
  if (record) {
    unsaved.set(changed, { ...record, version: versionFor(changed) });
  } else {
    unsaved.delete(changed);
    if (read(changed)) localStorage.removeItem(changed);
  }
  for (const [key, waiting] of unsaved) {
    if (stored(key)?.version > waiting.version) continue;
    attempt(() => {
      localStorage.setItem(key, JSON.stringify(waiting));
      unsaved.delete(key);
    });
  }
  byId("unsaved").hidden = unsaved.size === 0;
}

function attempt(work) {
  try {
    return work();
  } catch {
    return null; // storage may be full, or turned off
  }
}

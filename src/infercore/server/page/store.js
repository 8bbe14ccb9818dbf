// What the browser keeps. Each record has a key of its own, so that two tabs do not overwrite each other's chats.
//
// infercore.chat.ID   {version, id, updated, messages: [{role, content, reasoning?, remark?, error?}]}
// infercore.settings  {version, system, sampling: {CONTROL: number}}
//
// A record that is damaged, or of a later version, is not shown and not touched.

import { byId } from "./dom.js";

const VERSION = 1;
const CHAT = "infercore.chat.";
const SETTINGS = "infercore.settings";
const unsaved = new Map(); // records that the storage refused, by key

export function newChat() {
  const id = [...crypto.getRandomValues(new Uint32Array(3))].map((part) => part.toString(36)).join("");
  return { id, updated: Date.now(), messages: [] };
}

/** The newest first. */
export function savedChats() {
  const keys = new Set([...(attempt(() => Object.keys(localStorage)) ?? []), ...unsaved.keys()]);
  const chats = [...keys].filter((key) => key.startsWith(CHAT)).map(read);
  return chats.filter(isChat).sort((a, b) => b.updated - a.updated);
}

export const saveChat = (chat) => write(CHAT + chat.id, chat);
export const chatIdOf = (key) => (key?.startsWith(CHAT) ? key.slice(CHAT.length) : null);
export const savedSettings = () => ({ system: "", sampling: {}, ...read(SETTINGS) });
export const saveSettings = (settings) => write(SETTINGS, settings);

export function deleteChat(id) {
  unsaved.delete(CHAT + id);
  attempt(() => localStorage.removeItem(CHAT + id));
  flush();
}

/** What lasts only as long as the tab: the API key, and which chat is open. */
export const recall = (name) => attempt(() => sessionStorage.getItem(`infercore.${name}`));
export const remember = (name, text) => attempt(() => sessionStorage.setItem(`infercore.${name}`, text));

function isChat(record) {
  const isMessage = (message) => typeof message?.content === "string" && ["user", "assistant"].includes(message.role);
  return Array.isArray(record?.messages) && record.messages.length > 0 && record.messages.every(isMessage);
}

const stored = (key) => attempt(() => JSON.parse(localStorage.getItem(key)));

function read(key) {
  const record = unsaved.get(key) ?? stored(key);
  return record?.version === VERSION ? record : null;
}

function write(key, record) {
  unsaved.set(key, { ...record, version: VERSION });
  flush();
}

function flush() {
  for (const [key, record] of unsaved) {
    if (stored(key)?.version > VERSION) continue;
    attempt(() => {
      localStorage.setItem(key, JSON.stringify(record));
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

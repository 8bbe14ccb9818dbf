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

export function newChat() {
  const id = [...crypto.getRandomValues(new Uint32Array(3))].map((part) => part.toString(36)).join("");
  return { id, updated: Date.now(), messages: [] };
}

/** The newest first. */
export function savedChats() {
  const keys = attempt(() => Object.keys(localStorage)) ?? [];
  const chats = keys.filter((key) => key.startsWith(CHAT)).map(read);
  return chats.filter(isChat).sort((a, b) => b.updated - a.updated);
}

export const saveChat = (chat) => write(CHAT + chat.id, chat);
export const deleteChat = (id) => attempt(() => localStorage.removeItem(CHAT + id));
export const savedSettings = () => ({ system: "", sampling: {}, ...read(SETTINGS) });
export const saveSettings = (settings) => write(SETTINGS, settings);

/** What lasts only as long as the tab: the API key, and which chat is open. */
export const recall = (name) => attempt(() => sessionStorage.getItem(`infercore.${name}`));
export const remember = (name, text) => attempt(() => sessionStorage.setItem(`infercore.${name}`, text));

function isChat(record) {
  const isMessage = (message) => typeof message?.content === "string" && ["user", "assistant"].includes(message.role);
  return Array.isArray(record?.messages) && record.messages.length > 0 && record.messages.every(isMessage);
}

function read(key) {
  const record = attempt(() => JSON.parse(localStorage.getItem(key)));
  return record?.version === VERSION ? record : null;
}

function write(key, record) {
  const wasSaved = attempt(() => {
    localStorage.setItem(key, JSON.stringify({ ...record, version: VERSION }));
    return true;
  });
  byId("unsaved").hidden = Boolean(wasSaved);
}

function attempt(work) {
  try {
    return work();
  } catch {
    return null; // storage may be full, or turned off
  }
}

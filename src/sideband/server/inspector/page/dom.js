// Strings only ever become text nodes. The page's policy makes the browser refuse any other way.

export const $ = (id) => document.getElementById(id);

/** An element from "tag.class.class". Children that are null or false are left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  return fill(element, ...children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(2).filter((child) => child != null && child !== false));
  return element;
}

export const set = Object.assign;

export const count = (number) => number.toLocaleString("en");

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export function duration(seconds) {
  if (seconds === null) return "–";
  return seconds < 0.9995 ? `${Math.round(seconds * 1000)} ms` : `${seconds.toFixed(seconds < 100 ? 1 : 0)} s`;
}

export const clock = (unixTime) => new Date(unixTime * 1000).toLocaleTimeString("en-GB");

/** The two parts of a bar. Neither vanishes while it has a token. */
export function bands(cached, total) {
  const parts = Object.entries({ cached, fresh: total - cached }).filter(([, tokens]) => tokens > 0);
  return parts.map(([kind, tokens]) => set(h(`i.${kind}`), { style: `flex-grow: ${tokens}` }));
}

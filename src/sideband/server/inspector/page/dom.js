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

/** The part of a bar that lies between two of its `total` tokens. */
export function band(kind, start, end, total) {
  const element = h(`i.${kind}`);
  set(element.style, { left: `${(100 * start) / total}%`, width: `${(100 * (end - start)) / total}%` });
  return element;
}

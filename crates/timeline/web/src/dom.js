// The only place that makes elements. Strings become text nodes, so nothing from a job is ever markup.

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, string>} attributes
 * @param {...(Node | string | false | null | undefined)} children
 */
export function element(tag, attributes, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  for (const child of children) if (child) made.append(child);
  return made;
}

/**
 * @param {Record<string, string>} attributes
 * @param {() => void} action
 * @param {...(Node | string | false | null)} children
 */
export function button(attributes, action, ...children) {
  const made = element("button", { type: "button", ...attributes }, ...children);
  made.addEventListener("click", action);
  return made;
}

/**
 * @param {string[]} header
 * @param {Node[]} rows
 */
export function table(header, rows) {
  const titles = header.map((title) => element("th", { scope: "col" }, title));
  const head = titles.length > 0 && element("thead", {}, element("tr", {}, ...titles));
  return element("table", {}, head, element("tbody", {}, ...rows));
}

/** @param {string} id */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** @param {string} id of an input or a select */
export function field(id) {
  return /** @type {HTMLInputElement} */ (byId(id));
}

/** @param {string} name of a colour of the theme */
export function themed(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
}

/**
 * A sentence in which code stands between backticks.
 * @param {string} text
 * @param {(code: string) => Node} show
 */
export function prose(text, show = (code) => element("code", {}, code)) {
  const pieces = text.split("`");
  // A lone backtick is the job's own.
  if (pieces.length % 2 === 0) return element("span", {}, text);
  return element("span", {}, ...pieces.map((piece, index) => (index % 2 ? show(piece) : piece)));
}

/**
 * Code, with a button that copies it.
 * @param {string} text
 */
export function copyable(text) {
  const code = element("code", {}, text);
  const copy = button({ class: "copy" }, async () => {
    // A page that is served over plain HTTP has no clipboard, and the reader copies the selection.
    getSelection()?.selectAllChildren(code);
    await navigator.clipboard?.writeText(text);
    copy.textContent = navigator.clipboard ? "Copied" : "Selected";
  });
  copy.textContent = "Copy";
  copy.addEventListener("blur", () => copy.replaceChildren("Copy"));
  return element("span", { class: "copyable" }, code, copy);
}

// What outlasts a reload. It belongs to this tab, and ends with it.

export function stored(name, fallback) {
  return JSON.parse(sessionStorage.getItem(`tokenray.${name}`)) ?? fallback;
}

/** A browser keeps about 5 MB. Beyond that, `images` go first, and then the whole value. */
export function store(name, value) {
  const withoutImages = (key, field) => (key === "images" ? field.map(() => null) : field);
  for (const replacer of [null, withoutImages]) {
    try {
      return sessionStorage.setItem(`tokenray.${name}`, JSON.stringify(value, replacer));
    } catch {
      sessionStorage.removeItem(`tokenray.${name}`);
    }
  }
}

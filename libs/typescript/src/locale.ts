/** Selection of the components' language. */

export const LANGUAGES = ["en", "de", "fr", "es", "pt", "ja", "ar"] as const;
export type Language = (typeof LANGUAGES)[number];

export interface ResolvedLocale {
  /** A valid language tag, for dates and numbers. */
  tag: string;
  /** The language of the built-in texts. */
  language: Language;
}

function parseLocale(tag: string | null | undefined): Intl.Locale[] {
  try {
    return tag ? [new Intl.Locale(tag.replaceAll("_", "-"))] : [];
  } catch {
    return [];
  }
}

/** Use `locale`, else the `lang` that `element` inherits, else the browser's languages. */
export function resolveLocale(locale: string | null | undefined, element: Element): ResolvedLocale {
  const [explicit] = [locale, findInheritedLang(element)].flatMap(parseLocale);
  const candidates = explicit ? [explicit] : navigator.languages.flatMap(parseLocale);
  const match = candidates.find(({ language }) => LANGUAGES.includes(language as Language));
  return { tag: String(match ?? candidates[0] ?? "en"), language: (match?.language ?? "en") as Language };
}

function findInheritedLang(element: Element): string | null | undefined {
  const { host } = element.getRootNode() as Partial<ShadowRoot>;
  return element.closest("[lang]")?.getAttribute("lang") ?? (host && findInheritedLang(host));
}

/** Return the direction that `language` needs, or undefined to inherit the page's. */
export function getDirection(language: Language): "rtl" | undefined {
  return language === "ar" ? "rtl" : undefined;
}

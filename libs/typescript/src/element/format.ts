const TIME_UNITS = [
  ["year", 31_536_000],
  ["month", 2_592_000],
  ["day", 86_400],
  ["hour", 3600],
  ["minute", 60],
] as const;

/** A `timestamp` after `now` is shown as now: it results from a clock that is behind the server's. */
export function formatRelativeTime(timestamp: string, now: number, locale: string): string {
  const ageSeconds = (now - Date.parse(timestamp)) / 1000;
  const format = new Intl.RelativeTimeFormat(locale, { numeric: "auto" });
  const unit = TIME_UNITS.find(([, seconds]) => ageSeconds >= seconds);
  return unit ? format.format(-Math.trunc(ageSeconds / unit[1]), unit[0]) : format.format(0, "second");
}

/** Replace `{count}` in `text`. Without that placeholder, `count` is a prefix. */
export function formatCount(text: string, count: number): string {
  return text.includes("{count}") ? text.replace("{count}", String(count)) : `${count} ${text}`;
}

/** Return `url` as an absolute URL if it is http or https, so that a `javascript:` URL is never a link. */
export function parseHttpUrl(url: string | null | undefined, baseUrl: string): string | undefined {
  const parsed = url ? URL.parse(url, baseUrl) : null;
  return parsed && /^https?:$/.test(parsed.protocol) ? parsed.href : undefined;
}

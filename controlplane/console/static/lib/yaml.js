// Writes a resource as YAML for a config file. The console never reads YAML.

// Text that YAML reads back as the same text without quotes.
const PLAIN = /^(?!(?:true|false|null|yes|no|on|off|y|n)$)[a-z][\w./-]*$/i;

const scalar = (value) => (typeof value === "string" && PLAIN.test(value) ? value : JSON.stringify(value));
const isBlock = (value) => value !== null && typeof value === "object" && Object.keys(value).length > 0;

function lines(value) {
  if (!isBlock(value)) return [scalar(value)];
  if (Array.isArray(value)) {
    return value.flatMap((item) => lines(item).map((line, index) => (index ? "  " : "- ") + line));
  }
  return Object.entries(value).flatMap(([key, inner]) =>
    isBlock(inner)
      ? [`${scalar(key)}:`, ...lines(inner).map((line) => `  ${line}`)]
      : [`${scalar(key)}: ${scalar(inner)}`],
  );
}

export const yaml = (value) => `${lines(value).join("\n")}\n`;

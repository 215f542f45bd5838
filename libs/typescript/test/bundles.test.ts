import assert from "node:assert/strict";
import { test } from "node:test";
import { gzipSync } from "node:zlib";
import { build } from "esbuild";

const MAX_GZIPPED_BYTES = 15_000;

for (const entryPoint of ["browser/index.ts", "element/register.ts", "react/index.ts"]) {
  test(`${entryPoint} is under 15 KB gzipped`, async (context) => {
    const { outputFiles } = await build({
      entryPoints: [`${import.meta.dirname}/../src/${entryPoint}`],
      bundle: true,
      minify: true,
      format: "esm",
      charset: "utf8",
      external: ["react"],
      write: false,
    });
    const byteCount = gzipSync(Buffer.concat(outputFiles.map((file) => file.contents))).length;
    context.diagnostic(`${entryPoint}: ${byteCount} bytes`);
    assert.ok(byteCount < MAX_GZIPPED_BYTES, `${byteCount} bytes`);
  });
}

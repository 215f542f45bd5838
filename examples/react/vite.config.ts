import react from "@vitejs/plugin-react";
import { defineConfig } from "vite";
import { handleApiRequest } from "./backend.ts";

export default defineConfig({
  plugins: [
    react(),
    {
      name: "backend",
      configureServer: ({ middlewares }) => void middlewares.use("/api", handleApiRequest),
      configurePreviewServer: ({ middlewares }) => void middlewares.use("/api", handleApiRequest),
    },
  ],
});

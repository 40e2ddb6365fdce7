// Tells gatewayd what Pi is doing, and gives Pi its briefing and its tools.
import { execFile } from "node:child_process";
import { readFileSync } from "node:fs";
import { homedir } from "node:os";
import { dirname, join } from "node:path";

const MARGIN_MS = 2000;
const COMPACTION_MS = 300_000;
const TOOL_SECONDS = 960; // Longer than any tool waits.

function readJson(path: string): any {
  try {
    return JSON.parse(readFileSync(path, "utf8"));
  } catch {
    return undefined;
  }
}

const setting = (name: string) =>
  readJson(join(process.env.PI_CODING_AGENT_DIR ?? join(homedir(), ".pi/agent"), name));

function savedTrust(folder: string): boolean | undefined {
  const decision = setting("trust.json")?.[folder];
  if (typeof decision === "boolean") return decision;
  return dirname(folder) === folder ? undefined : savedTrust(dirname(folder));
}

export default function (pi: any) {
  const wiring = readJson(join(process.env.GATEWAYD_GRANT_DIR ?? "", "pi.json")) ?? {};
  let queue = Promise.resolve("");
  let briefing = "";
  let prompt = "";
  let working = false;
  let failures = 0;
  let failed: object | undefined;
  let timer: NodeJS.Timeout | undefined;

  const send = (report: object) =>
    new Promise<string>((resolve) => {
      const hook = execFile(process.env.PEBREL_HOOK_EXE!, ["pi"], (_error, out) => resolve(out));
      hook.stdin?.on("error", () => {}).end(JSON.stringify(report));
    });
  const report = (event: object) => (queue = queue.then(() => send(event)).catch(() => ""));
  const event = (kind: string, { sessionManager }: any) => ({
    kind,
    session_id: sessionManager.getSessionId(),
    transcript_path: sessionManager.getSessionFile(),
  });

  // Pi ends a turn with an error before it retries. It says when it has given up, but before
  // version 1 it did not: there a failure counts if no start follows in the time of a retry.
  const reportFailure = () => {
    clearTimeout(timer);
    if (failed) report(failed);
    failed = undefined;
    failures = 0;
  };
  const reportFailureAfter = (delay: number) => {
    clearTimeout(timer);
    if (failed && !pi.registerMcpServer) timer = setTimeout(reportFailure, delay).unref();
  };

  if (wiring.mcp) {
    pi.registerMcpServer?.("gatewayd", { ...wiring.mcp, exposure: "direct", timeout: TOOL_SECONDS });
  }
  // A fork is a new folder each time, of a project that the user has already decided on.
  pi.on("project_trust", ({ cwd }: any) => {
    const isFork = wiring.fork_of && (cwd + "/").startsWith(wiring.root + "/");
    const isTrusted = isFork && savedTrust(cwd) === undefined && savedTrust(wiring.fork_of);
    return { trusted: isTrusted ? "yes" : "undecided" };
  });
  pi.on("session_start", async (_event: any, ctx: any) => {
    briefing = await report({ ...event("session-start", ctx), replaces_session: true });
  });
  pi.on("before_agent_start", async (start: any) => {
    prompt = start.prompt;
    briefing += await report({ kind: "news" });
    return briefing ? { systemPrompt: `${start.systemPrompt}\n\n${briefing}` } : undefined;
  });
  pi.on("agent_start", (_event: any, ctx: any) => {
    clearTimeout(timer);
    failed = undefined;
    working = true;
    report({ ...event("prompt", ctx), message: prompt });
  });
  // Pi waits for this, and so for the turn's checkpoint.
  pi.on("tool_call", async ({ toolName, input }: any) => {
    const tool_input = { command: input?.command, path: input?.path };
    await report({ kind: "tool", tool_name: toolName, tool_input });
  });
  pi.on("ui_prompt_start", () => void report({ kind: "attention" }));
  pi.on("ui_prompt_end", () => void report({ kind: working ? "tool-complete" : "answered" }));
  pi.on("agent_end", (end: any, ctx: any) => {
    const last = end.messages.at(-1);
    const parts = Array.isArray(last?.content) ? last.content : [];
    const text = parts.map((part: any) => part.text ?? "").join("");
    const stop_reason = ctx.signal?.aborted ? "aborted" : last?.stopReason;
    const done = { ...event("done", ctx), stop_reason, message: last?.errorMessage || text };
    working = false;
    if (stop_reason === "error") {
      failed = done;
      const firstDelay = setting("settings.json")?.retry?.baseDelayMs ?? 2000;
      reportFailureAfter(firstDelay * 2 ** failures++ + MARGIN_MS);
    } else {
      failures = 0;
      report(done);
    }
  });
  pi.on("agent_settled", reportFailure);
  pi.on("session_before_compact", () => reportFailureAfter(COMPACTION_MS));
  pi.on("session_compact", () => reportFailureAfter(MARGIN_MS));
  pi.on("session_shutdown", async (shutdown: any, ctx: any) => {
    clearTimeout(timer);
    if (shutdown.reason === "quit") await report(event("session-end", ctx));
  });
}

// Tells gatewayd when Pi's turns begin and end, and adds its briefing to the system prompt.
import { execFile } from "node:child_process";
import { readFileSync } from "node:fs";
import { homedir } from "node:os";

const MARGIN_MS = 2000;
const COMPACTION_MS = 300_000;

function firstRetryDelay(): number {
  const directory = process.env.PI_CODING_AGENT_DIR ?? `${homedir()}/.pi/agent`;
  try {
    return JSON.parse(readFileSync(`${directory}/settings.json`, "utf8")).retry?.baseDelayMs ?? 2000;
  } catch {
    return 2000;
  }
}

export default function (pi: any) {
  let queue = Promise.resolve("");
  let briefing = "";
  let failures = 0;
  let failed: object | undefined;
  let timer: NodeJS.Timeout | undefined;

  const send = (report: object) =>
    new Promise<string>((resolve) => {
      const hook = execFile(process.env.PEBREL_HOOK_EXE!, ["pi"], (_error, out) => resolve(out));
      hook.stdin?.on("error", () => {}).end(JSON.stringify(report));
    });
  const report = (event: object) => (queue = queue.then(() => send(event)).catch(() => ""));
  const event = (kind: string, ctx: any) => ({ kind, session_id: ctx.sessionManager.getSessionId() });

  // Pi ends a turn with an error before it retries, and tells extensions nothing of the retry.
  // So a failure is reported only if no new start follows in the time that a retry would take.
  const reportFailureAfter = (delay: number) => {
    clearTimeout(timer);
    if (!failed) return;
    timer = setTimeout(() => {
      report(failed!);
      failed = undefined;
      failures = 0;
    }, delay).unref();
  };

  pi.on("session_start", async (_event: any, ctx: any) => {
    briefing = await report(event("session-start", ctx));
  });
  pi.on("before_agent_start", (start: any) =>
    briefing ? { systemPrompt: `${start.systemPrompt}\n\n${briefing}` } : undefined,
  );
  pi.on("agent_start", (_event: any, ctx: any) => {
    clearTimeout(timer);
    failed = undefined;
    report(event("prompt", ctx));
  });
  pi.on("agent_end", (end: any, ctx: any) => {
    const last = end.messages.at(-1);
    const parts = Array.isArray(last?.content) ? last.content : [];
    const text = parts.map((part: any) => part.text ?? "").join("");
    const done = {
      ...event("done", ctx),
      stop_reason: last?.stopReason,
      message: text || last?.errorMessage,
    };
    if (last?.stopReason === "error") {
      failed = done;
      reportFailureAfter(firstRetryDelay() * 2 ** failures++ + MARGIN_MS);
    } else {
      failures = 0;
      report(done);
    }
  });
  pi.on("session_before_compact", () => reportFailureAfter(COMPACTION_MS));
  pi.on("session_compact", () => reportFailureAfter(MARGIN_MS));
  pi.on("session_shutdown", async (shutdown: any, ctx: any) => {
    clearTimeout(timer);
    if (shutdown.reason === "quit") await report(event("session-end", ctx));
  });
}

// Tells gatewayd what OpenCode is doing, and adds its briefing to the system prompt.
import { execFile } from "node:child_process";

// What gatewayd set for OpenCode's start is not meant for the commands that it runs.
const OWN_VARIABLES = JSON.parse(process.env.GATEWAYD_OPENCODE_VARIABLES ?? "{}");

export const Gatewayd = async () => {
  let queue = Promise.resolve("");
  const send = (report) =>
    new Promise((resolve) => {
      const hook = execFile(process.env.PEBREL_HOOK_EXE, ["opencode"], (_error, out) => resolve(out));
      hook.stdin?.on("error", () => {}).end(JSON.stringify(report));
    });
  const report = (event) => (queue = queue.then(() => send(event)).catch(() => ""));

  let briefing = report({ kind: "session-start" });
  const subagents = new Set();
  const questions = new Set();
  let turn;

  const onEvent = ({ type, properties: about }) => {
    if (type === "session.created" && about.info?.parentID) subagents.add(about.info.id);
    if (/^(permission|question)\.asked$/.test(type)) {
      questions.add(about.id);
      report({ kind: "attention" });
    } else if (/^(permission|question)\.(replied|rejected)$/.test(type)) {
      questions.delete(about.requestID);
      if (turn && (about.reply === "reject" || type.endsWith("rejected"))) turn.stop_reason = "aborted";
      if (turn && !questions.size) report({ kind: "tool-complete" });
    } else if (!turn || about?.sessionID !== turn.session_id) {
      return;
    } else if (type === "session.error") {
      turn.stop_reason = about.error?.name === "MessageAbortedError" ? "aborted" : "error";
      turn.message = about.error?.data?.message ?? about.error?.name;
    } else if (type === "session.idle") {
      report({ kind: "done", ...turn });
      questions.clear();
      turn = undefined;
    }
  };

  return {
    event: async ({ event }) => onEvent(event),
    "chat.message": async ({ sessionID }, { parts }) => {
      if (subagents.has(sessionID)) return;
      turn = { session_id: sessionID };
      const message = parts.map((part) => part.text ?? "").join("");
      report({ kind: "prompt", session_id: sessionID, replaces_session: true, message });
      briefing = Promise.all([briefing, report({ kind: "news" })]).then((parts) => parts.join(""));
    },
    // OpenCode waits for this, and so for the turn's checkpoint.
    "tool.execute.before": async ({ tool }, { args }) => {
      const tool_input = { command: args?.command, path: args?.filePath ?? args?.path };
      await report({ kind: "tool", tool_name: tool, tool_input });
    },
    "experimental.text.complete": async ({ sessionID }, { text }) => {
      if (turn?.session_id === sessionID) turn = { session_id: sessionID, message: text };
    },
    "experimental.chat.system.transform": async (_input, { system }) => {
      if (await briefing) system.push(await briefing);
    },
    "shell.env": async (_input, { env }) => Object.assign(env, OWN_VARIABLES),
  };
};

// Words for the person who chats: why an answer waits, and what to do about an error.

import { counted } from "./dom.js";

/** `model` is an entry of /v1/models. `isFirst` says that the chat has no earlier turn. */
export function explainError(error, model, isFirst) {
  const shorten = isFirst ? "Shorten the message." : "Shorten the message, or start a new chat.";
  if (error.code === "context_length_exceeded") {
    const limit = counted(model.max_model_len, "token");
    return `This ${isFirst ? "message" : "chat"} is too long for ${model.id}, which reads ${limit} at most. ${shorten}`;
  }
  const later = error.retryAfter ? `Try again in ${error.retryAfter} s.` : "Try again in a moment.";
  const advice = {
    400: "Change the message or the settings, or choose another model.",
    401: "Enter a valid one, and send the message again.",
    403: "Choose another model, or use another API key.",
    404: "Choose another model.",
    413: shorten,
  };
  return `${error.message.replace(/[^.?!]$/, "$&.")} ${advice[error.status] ?? later}`;
}

/** `status` is the model's entry in /status, or null if the server has not given one. */
export function explainWait(status, { hasBegun, hasLostReplica }) {
  if (!status || status.state === "unknown") return "Waiting for the server, which cannot say how the model is doing";
  if (hasLostReplica || (hasBegun && status.state !== "ready")) {
    return "The model lost a replica. The answer will go on as soon as another takes it over";
  }
  if (status.state === "asleep") return "The model was asleep, and is waking up";
  if (status.state === "loading") {
    return status.wait_reason ? `Waiting for the model: ${status.wait_reason}` : "The model is loading";
  }
  if (status.state === "failed") return "The model has failed to start";
  const total = (key) => status.replicas.reduce((sum, replica) => sum + replica[key], 0);
  if (status.queued + total("waiting")) return `Queued: the model is busy with ${counted(total("running"), "request")}`;
  return hasBegun ? "Waiting for the next token" : "The model is reading the chat";
}

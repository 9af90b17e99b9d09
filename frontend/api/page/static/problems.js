// Puts the API's errors in the chat's own terms. The server's messages are for programmers, and name fields and routes.

const TOO_LONG = "The conversation is too long for this model. Shorten the message, or start a new chat.";
const BY_CODE_OR_STATUS = new Map([
  ["context_length_exceeded", TOO_LONG],
  [413, TOO_LONG],
  ["model_not_found", "This model is no longer served. Choose another."],
  ["no_worker", "No worker is ready for this model. Send the message again when one is."],
]);

// Besides the model's name, the conversation is all that the page sends.
const CONVERSATION_FIELD = /(?:the )?`messages[^`]*`/gi;

export function explain({ code, status, message }) {
  const reworded = message.replace(CONVERSATION_FIELD, (_, offset) => `${offset ? "the" : "The"} conversation`);
  return BY_CODE_OR_STATUS.get(code) ?? BY_CODE_OR_STATUS.get(status) ?? reworded;
}

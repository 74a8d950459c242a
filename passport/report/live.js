// Under `passport serve`: fetching new data, and knowing whether that still works.

const POLL_MS = 5000, VERSION_TIMEOUT_MS = 15000, DATA_TIMEOUT_MS = 120000;

async function ask(path, timeout_ms) {
  const request = new AbortController(), timer = setTimeout(() => request.abort(), timeout_ms);
  let answer, text;
  try {
    answer = await fetch(path, {signal: request.signal});
    text = await answer.text();
  } catch {
    throw new Error("The server does not answer.");
  } finally {
    clearTimeout(timer);
  }
  if (!answer.ok) throw new Error(`The server answered ${answer.status}: ${shorten(text, 300)}`);
  return text;
}

// Returns the connection: its `error` if the last attempt failed, and when the data was last known to be current.
// `onData` gets each new version, and `onAttempt` is called after every attempt.
function follow({version, error}, onData, onAttempt) {
  const connection = {error, confirmedAt: Date.now() / 1000};
  async function poll() {
    try {
      if (await ask("version", VERSION_TIMEOUT_MS) !== version) {
        const data = JSON.parse(await ask("data", DATA_TIMEOUT_MS));
        onData(data);
        version = data.version;
      }
      Object.assign(connection, {error: null, confirmedAt: Date.now() / 1000});
    } catch (failure) {
      connection.error = failure.message;
    }
    setTimeout(poll, POLL_MS);
    onAttempt();
  }
  setTimeout(poll, POLL_MS);
  return connection;
}

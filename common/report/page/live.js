
// Keeps a served page current. It stays as it is while it is being studied, and once the job has
// gone, which a plain reload would answer with the browser's error page.

const RELOAD_MS = 3000;

async function reloadIfIdle() {
  const isStudied = !byId("whole").hidden || !byId("tip").hidden || String(getSelection());
  if (!document.hidden && !isStudied) {
    const answers = await fetch("healthz").then(({ ok }) => ok, () => false);
    if (answers) return location.reload();
    if (!run.end) byId("status").textContent = "No answer";
  }
  setTimeout(reloadIfIdle, RELOAD_MS);
}

setTimeout(reloadIfIdle, RELOAD_MS);

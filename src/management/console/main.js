// Where the console starts: it shows the login form or the views, and switches between them.

import { ApiError, post } from "./common/api.js";
import { h, replace } from "./common/dom.js";
import { textField } from "./common/fields.js";
import { form } from "./common/form.js";
import { refreshSession, session } from "./common/session.js";
import { Shell, brand } from "./shell.js";

/** Set while there may be a login to resume. Without it, asking the broker would only earn a refusal. */
const RESUMABLE = "leveret.logged-in";

/** It outlasts a login that ends by itself, as in a restart, and with it all that the user has typed. @type {Shell | undefined} */
let shell;

async function enter() {
  await refreshSession();
  localStorage.setItem(RESUMABLE, "yes");
  if (shell?.user !== session.user.name) shell = new Shell(logOut);
  shell.show();
}

async function logOut() {
  shell?.hide();
  shell = undefined;
  try {
    await post(["logout"]);
    history.replaceState(null, "", "#/");
    showLogin();
  } catch {
    showLogin("The broker could not be told, so your login may still be valid.");
  }
}

/** @param {string} [notice] */
function showLogin(notice) {
  localStorage.removeItem(RESUMABLE);
  const username = textField("Username", { name: "username", autocomplete: "username", required: true });
  const password = textField("Password", { name: "password", type: "password", autocomplete: "current-password" });
  const run = async () => {
    await post(["login"], { username: username.read(), password: password.read() });
    await enter();
  };
  const panel = h(
    "div",
    { class: "card" },
    h("h1", {}, brand()),
    notice && h("p", { class: "muted" }, notice),
    form({ fields: [username, password], submit: "Log in", run }),
  );
  document.title = "Log in · Leveret";
  replace(document.body, h("main", { class: "login" }, panel));
  username.input.focus();
}

addEventListener("login-ended", () => {
  if (!shell?.isShown) return;
  shell.hide();
  showLogin("Your login has ended. Log in again to go on where you were.");
});

document.documentElement.dataset.theme = localStorage.getItem("leveret.theme") ?? "";

if (localStorage.getItem(RESUMABLE)) {
  enter().catch((error) => (error instanceof ApiError ? showLogin() : reportError(error)));
} else {
  showLogin();
}

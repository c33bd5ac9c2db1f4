// Starts the console: the form to sign in, or else the frame with its pages.

import { Frame } from "./frame.js";
import { live } from "./lib/live.js";
import { createApp } from "./lib/view.js";
import { resume, signInPage } from "./pages/sign-in.js";

const app = createApp(() => (live.profile ? Frame({}) : signInPage()));
app.config.errorHandler = (error) => reportError(error);
app.mount(document.body);
resume();

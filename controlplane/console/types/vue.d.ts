// The module that web.py serves as /vue.js.

import * as Vue from "vue";

export default Vue;

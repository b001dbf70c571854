//! The Lua scripts. Each touches one slot, and takes users' text only as arguments.

use std::sync::LazyLock;

use super::link::Script;

macro_rules! script {
    ($name:ident, $number:literal, $($file:literal),+) => {
        pub(super) static $name: LazyLock<Script> =
            LazyLock::new(|| Script::new($number, concat!($(include_str!(concat!("lua/", $file, ".lua"))),+)));
    };
}

script!(TAKE, 0, "header", "take");
script!(RENEW, 1, "header", "renew");
script!(WAIT, 2, "header", "wait");
script!(RELEASE, 3, "header", "release");
script!(COMMIT, 4, "header", "store", "commit");
script!(WRITE, 5, "store", "write");
script!(OPEN, 6, "metadata", "open");
script!(TAG, 7, "metadata", "receipt", "tag");
script!(CHECK_ACL, 8, "check_acl");
script!(REFRESH, 9, "header", "refresh");
script!(CLEAR, 10, "metadata", "receipt", "clear");

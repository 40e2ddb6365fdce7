# gatewayd's shell integration for fish, run after the user's own files.
set -g __gatewayd_mark $GATEWAYD_MARK
set -e GATEWAYD_MARK

function __gatewayd_start --on-event fish_preexec
    printf '\e]133;C;gatewayd=%s\a' $__gatewayd_mark
end
function __gatewayd_end --on-event fish_postexec
    set -g __gatewayd_status $status
end
function __gatewayd_prompt --on-event fish_prompt
    printf '\e]133;D;%s;gatewayd=%s\a' "$__gatewayd_status" $__gatewayd_mark
    set -e __gatewayd_status
end

# After Ctrl-C, and for a line that it cannot parse, fish draws a prompt without that event.
function __gatewayd_cancelled --on-event fish_cancel
    printf '\e]133;D;;gatewayd=%s\a' $__gatewayd_mark
end
function __gatewayd_rejected --on-event fish_posterror
    printf '\e]133;R;gatewayd=%s\a' $__gatewayd_mark
end

# gatewayd's shell integration for zsh. With ZDOTDIR put back, zsh reads the user's other files.
typeset -g __gatewayd_mark=$GATEWAYD_MARK
if [[ -n ${GATEWAYD_ZDOTDIR-} ]]; then ZDOTDIR=$GATEWAYD_ZDOTDIR; else unset ZDOTDIR; fi
unset GATEWAYD_MARK GATEWAYD_ZDOTDIR

__gatewayd_start() {
    builtin printf '\e]133;C;gatewayd=%s\a' "$__gatewayd_mark"
    __gatewayd_check_soon
}
__gatewayd_prompt() {
    builtin printf '\e]133;D;%s;gatewayd=%s\a' "${1-$?}" "$__gatewayd_mark"
    typeset -g __gatewayd_reported=1
}

# A start-up file, now or when it is sourced again, may assign to the lists of hooks and so drop
# ours. What is scheduled runs just after those hooks, and nothing assigns to that.
__gatewayd_check_soon() {
    typeset -g __gatewayd_reported=
    builtin sched +0 __gatewayd_check
}
__gatewayd_check() {
    local last=$?
    __gatewayd_add_hooks
    [[ -n $__gatewayd_reported ]] || __gatewayd_prompt $last
}
__gatewayd_add_hooks() {
    builtin emulate -L zsh
    typeset -ga preexec_functions precmd_functions
    (( ${preexec_functions[(I)__gatewayd_start]} )) || preexec_functions+=(__gatewayd_start)
    (( ${precmd_functions[(I)__gatewayd_prompt]} )) || precmd_functions+=(__gatewayd_prompt)
}
__gatewayd_add_hooks
__gatewayd_check_soon

[[ -r ${ZDOTDIR:-$HOME}/.zshenv ]] && source "${ZDOTDIR:-$HOME}/.zshenv"

# gatewayd's shell integration for zsh. With ZDOTDIR put back, zsh reads the user's other files.
typeset -g __gatewayd_mark=$GATEWAYD_MARK
if [[ -n ${GATEWAYD_ZDOTDIR-} ]]; then ZDOTDIR=$GATEWAYD_ZDOTDIR; else unset ZDOTDIR; fi
unset GATEWAYD_MARK GATEWAYD_ZDOTDIR
[[ -r ${ZDOTDIR:-$HOME}/.zshenv ]] && source "${ZDOTDIR:-$HOME}/.zshenv"

__gatewayd_start() { builtin printf '\e]133;C;gatewayd=%s\a' "$__gatewayd_mark"; }
__gatewayd_prompt() { builtin printf '\e]133;D;%s;gatewayd=%s\a' "$?" "$__gatewayd_mark"; }
typeset -ga preexec_functions precmd_functions
preexec_functions+=(__gatewayd_start)
precmd_functions+=(__gatewayd_prompt)

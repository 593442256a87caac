# shellcheck shell=bash
# Completes commands, flags and their choices from --help. Anything else is completed as a file name.
_offload() {
    local program=${1/#\~/$HOME} word=$2 previous=$3 command=() help words=
    [[ $program != *offload-bench || $COMP_CWORD = 1 ]] || command=("${COMP_WORDS[1]}")
    help=$("$program" "${command[@]}" --help 2>/dev/null)
    if [[ $word = -* ]]; then
        words=$(grep -oE '^  (-[a-z-]+, )*-[a-z-]+' <<<"$help" | tr -d ,)
    elif [[ $COMP_CWORD = 1 ]]; then
        words=$(sed -n '/^Commands:/,/^$/s/^  \([a-z]*\) .*/\1/p' <<<"$help")
    elif [[ $previous =~ ^-[a-z-]+$ ]]; then
        words=$(sed -nE "s/^  (-[a-z-]+, )*$previous(, -[a-z-]+)* ([[:alnum:]_.]+(\|[[:alnum:]_.]+)+)( .*)?$/\3/p" <<<"$help")
    fi
    mapfile -t COMPREPLY < <(compgen -W "${words//|/ }" -- "$word")
}
complete -o default -F _offload offload-run offload-serve offload-pack offload-bench

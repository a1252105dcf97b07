# Kills every process of a Landlock sandbox when stdin closes, whether the harness finished or died.
# It runs in the domain around the sandbox's, so the kernel lets it reach the sandbox's processes and no others.

may_signal() { kill -0 "${1##*/}"; }
may_inspect() { [ -e "$1/root" ]; }

# A test is usable only if it fails for the harness. The harness's reply proves that it was alive during the test.
if ! may_signal "/proc/$PPID"; then
    reaches=may_signal
elif ! may_inspect "/proc/$PPID"; then
    reaches=may_inspect
else
    exit 1
fi
$reaches "/proc/$$" && [ -e "/proc/$$/root" ] || exit 1
echo "$reaches"
read -r _ || exit 1
read -r _

# Two clean passes, since a process may fork and exit while one is under way.
clean=0 passes=0
while [ $((clean += 1)) -le 2 ] && [ $((passes += 1)) -le 1000 ]; do
    # Threads, since the first thread of a process may end before the others.
    for task in /proc/[0-9]*/task/[0-9]*; do
        process=${task#/proc/}
        process=${process%%/*}
        # The harness may still have the thread that made the domain.
        [ "$process" != $$ ] && [ "$process" != "$PPID" ] && $reaches "$task" || continue
        read -r stat <"$task/stat" || continue
        kill -KILL "$process"
        case ${stat##*) } in [ZX]*) ;; *) clean=0 ;; esac
    done
    [ "$clean" != 0 ] || sleep 0.02
done

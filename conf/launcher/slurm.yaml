name: slurm # a job, or an array for a sweep
nodes: 1 # for each job
nproc: 1 # ranks on each node
gpus: null # on each node; null is one for each rank with accelerator=cuda, and otherwise none
cpus: null # for each rank; null is the cluster's default
memory: null # on each node, such as 16G; null is the cluster's default
minutes: 60 # the time limit, near which a job saves and requeues itself
grace: 120 # seconds before that limit at which it is told to
timeout: 600 # seconds for which a rank may be frozen, or its node gone, before the job ends
partition: null # null is the cluster's default
account: null # null is yours by default
qos: null # quality of service; null is the cluster's default
constraint: null # features that the nodes must have
setup: [] # shell lines that run before the ranks start, such as "module load cuda"
parallel: 256 # jobs of a sweep that may run at once
wait: false # follow the jobs until they end
dry_run: false # print the script, and submit nothing

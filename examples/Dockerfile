# Ray, CUDA and Tokenray in one image. From the repository's root:
#   docker build --file examples/Dockerfile --tag registry.example.com/tokenray:0.1.0 .
FROM rayproject/ray:2.61.0-py311-cu130

COPY --chown=ray pyproject.toml constraints.txt README.md /home/ray/tokenray/
COPY --chown=ray serve_app /home/ray/tokenray/serve_app
COPY --chown=ray cluster/check_node.py /home/ray/tokenray/cluster/
RUN cd ~/tokenray && pip install --no-cache-dir --constraint constraints.txt --editable '.[cloud]'
RUN python ~/tokenray/cluster/check_node.py

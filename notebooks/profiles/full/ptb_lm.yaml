profile: full
data: download
model_type: small
epochs: 0
confirm: false
deadline: 14400

# A CloudFormation template: a role that can only start and end the cluster's own workers, and a
# security group that lets in SSH from one address. docs/deployment.md has the steps.
AWSTemplateFormatVersion: "2010-09-09"
Description: The least access that a Tokenray cluster needs

Parameters:
  Vpc:
    Type: AWS::EC2::VPC::Id
  SshFrom:
    Type: String
    Description: The IPv4 address from which you run `ray up`
    AllowedPattern: '\d{1,3}(\.\d{1,3}){3}'
  Clusters:
    Type: String
    Description: The `cluster_name`s that it is for. The star leaves room for an upgrade's second cluster
    Default: tokenray*

Resources:
  Nodes:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: Tokenray nodes
      VpcId: {Ref: Vpc}
      SecurityGroupIngress:
        - {IpProtocol: tcp, FromPort: 22, ToPort: 22, CidrIp: {Fn::Sub: "${SshFrom}/32"}}

  BetweenNodes:
    Type: AWS::EC2::SecurityGroupIngress
    Properties:
      GroupId: {Ref: Nodes}
      SourceSecurityGroupId: {Ref: Nodes}
      IpProtocol: "-1"

  # Workers have no role, so the head needs no right to pass one on.
  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}
      Policies:
        - PolicyName: autoscaler
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Sid: SeeMachines
                Effect: Allow
                Action: [ec2:DescribeInstances, ec2:DescribeInstanceTypes]
                Resource: "*"  # AWS cannot narrow these
              - Sid: StartWorkers
                Effect: Allow
                Action: [ec2:RunInstances]
                Resource:
                  Fn::Sub: arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*
                Condition:
                  StringLike: {aws:RequestTag/ray-cluster-name: {Ref: Clusters}}
              - Sid: WhatWorkersAreMadeOf
                Effect: Allow
                Action: [ec2:RunInstances]
                Resource:
                  - Fn::Sub: arn:${AWS::Partition}:ec2:${AWS::Region}:*:security-group/${Nodes}
                  - Fn::Sub: arn:${AWS::Partition}:ec2:${AWS::Region}:*:image/*
                  - Fn::Sub: arn:${AWS::Partition}:ec2:${AWS::Region}:*:key-pair/*
                  - Fn::Sub: arn:${AWS::Partition}:ec2:${AWS::Region}:*:network-interface/*
                  - Fn::Sub: arn:${AWS::Partition}:ec2:${AWS::Region}:*:spot-instances-request/*
                  - Fn::Sub: arn:${AWS::Partition}:ec2:${AWS::Region}:*:subnet/*
                  - Fn::Sub: arn:${AWS::Partition}:ec2:${AWS::Region}:*:volume/*
              - Sid: TagWorkersAsTheyStart
                Effect: Allow
                Action: [ec2:CreateTags]
                Resource:
                  Fn::Sub: arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*
                Condition:
                  StringEquals: {ec2:CreateAction: RunInstances}
              - Sid: TagAndEndOwnMachines
                Effect: Allow
                Action: [ec2:CreateTags, ec2:TerminateInstances]
                Resource:
                  Fn::Sub: arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*
                Condition:
                  StringLike: {aws:ResourceTag/ray-cluster-name: {Ref: Clusters}}
              - Sid: FirstSpotMachineOfTheAccount
                Effect: Allow
                Action: [iam:CreateServiceLinkedRole]
                Resource: "*"
                Condition:
                  StringEquals: {iam:AWSServiceName: spot.amazonaws.com}

  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      Roles: [{Ref: HeadRole}]

Outputs:
  IamInstanceProfile:
    Value: {Ref: HeadProfile}
  SecurityGroupId:
    Value: {Ref: Nodes}
